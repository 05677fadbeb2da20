// The loader's uploads. Through PyTorch, each small one would cost the training thread several times as much.
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "driver/api.hpp"
#include "python/native/bindings.hpp"

namespace cuev::python {
namespace {

// A range's offset from the start of its slot, and its size.
using Span = std::tuple<std::size_t, std::size_t>;

// From a slot in pinned memory, one span to each target. Returns an event that follows the copies.
Event upload(std::uintptr_t slot, const std::vector<Span>& spans, const std::vector<CUdeviceptr>& targets,
             std::uintptr_t handle, int gpu) {
  return on_stream(handle, gpu, [&](CUstream stream) {
    for (std::size_t index = 0; index < spans.size(); ++index) {
      const auto [offset, bytes] = spans[index];
      if (bytes != 0)
        driver::cuda().upload(targets.at(index), reinterpret_cast<const void*>(slot + offset), bytes, stream);
    }
    Event uploaded;
    uploaded.record(stream);
    return uploaded;
  });
}

bool is_idle(std::uintptr_t handle, int gpu) {
  return on_stream(handle, gpu, [](CUstream stream) {
    return driver::cuda().stream_query.unchecked(stream) == CUDA_SUCCESS;
  });
}

}  // namespace

void bind_upload(nb::module_& module) {
  module.def("upload", upload, "slot"_a, "spans"_a, "targets"_a, "stream"_a, "gpu"_a);
  module.def("is_idle", is_idle, "stream"_a, "gpu"_a);
}

}  // namespace cuev::python
