// The extension module is thin: it takes numbers and bytes, which the Python package has already checked.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <cuev/cuev.hpp>
#include <exception>

#include "python/native/gil.hpp"

namespace cuev::python {

namespace nb = nanobind;

void bind_errors();
void bind_client(nb::module_& module);
void bind_events(nb::module_& module);
void bind_buffer(nb::module_& module);

// Sets the Python exception that stands for one of cuev's. Rethrows any other.
void set_python_error(const std::exception_ptr& thrown);

inline Timeout seconds(double count) { return std::chrono::duration<double>(count); }

inline std::string text_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

inline std::optional<std::string> uuid_of(const std::optional<Device>& device) {
  return device ? std::optional(device->uuid()) : std::nullopt;
}

}  // namespace cuev::python
