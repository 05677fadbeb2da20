// Turns exceptions into statuses.
#pragma once

#include <cuev/cuev.h>

#include <exception>

namespace cuev::detail::c {

// Keeps the message for `cuev_last_error`.
cuev_status report(const std::exception& error) noexcept;

// It lets a cancelled thread unwind, which is no `std::exception`.
template <class Call>
cuev_status status_of(const Call& call) {
  try {
    call();
    return CUEV_OK;
  } catch (const std::exception& error) {
    return report(error);
  }
}

[[noreturn]] void throw_null(const char* what);

template <class Value>
Value& required(Value* pointer, const char* what) {
  if (pointer == nullptr) throw_null(what);
  return *pointer;
}

// For a call with one result. `get` is not called with nowhere to put that.
template <class Value, class Get>
cuev_status give(Value* result, const Get& get) {
  return status_of([&] {
    Value& place = required(result, "the place for the result");
    place = get();
  });
}

}  // namespace cuev::detail::c
