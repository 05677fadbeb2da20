// The extension module is thin: it takes numbers and bytes, which the Python package has already checked.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <unistd.h>

#include <cuev/binding.hpp>
#include <cuev/cuev.hpp>
#include <exception>

#include "driver/context.hpp"
#include "python/native/gil.hpp"

namespace cuev::python {

namespace nb = nanobind;
using namespace nb::literals;

void bind_errors();
void bind_answer_reader(nb::module_& module);
void bind_broken_waits(nb::module_& module);
void bind_channel(nb::module_& module);
void bind_client(nb::module_& module);
void bind_events(nb::module_& module);
void bind_host_memory(nb::module_& module);
void bind_queue(nb::module_& module);
void bind_task_queue(nb::module_& module);
void bind_upload(nb::module_& module);
void bind_waits(nb::module_& module);
void bind_buffer(nb::module_& module);

// For an error that the program is about to get in this thread.
nb::object to_python_exception(const Error& error);

// Sets the Python exception that stands for one of cuev's. Rethrows any other.
void set_python_error(const std::exception_ptr& thrown);

// A call is about to raise `PeerLost` in this thread, which must not then get the same from outside.
void withdraw_redundant_throw();

inline Timeout seconds(double count) { return std::chrono::duration<double>(count); }

inline std::string text_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

inline std::optional<std::string> uuid_of(const std::optional<Device>& device) {
  return device ? std::optional(device->uuid()) : std::nullopt;
}

// A default stream's handle does not say which GPU it is of. If `gpu` does, its context is current for the
// call.
template <class Call>
auto on_stream(std::uintptr_t handle, int gpu, const Call& call) {
  return without_gil([&] {
    std::optional<driver::ContextScope> scope;
    if (gpu >= 0) scope.emplace(driver::lasting_primary(gpu));
    return call(reinterpret_cast<CUstream>(handle));
  });
}

}  // namespace cuev::python
