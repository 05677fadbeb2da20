#pragma once

#include <cuev/errors.hpp>

namespace cuev::detail {

// What a public object points to. Throws `Closed` if it has been moved from.
template <class Pointer>
auto& unless_moved_from(
    const Pointer& pointer,
    const char* message = "this object has been moved from; use the one that it was moved to") {
  if (!pointer) throw Closed(message);
  return *pointer;
}

}  // namespace cuev::detail
