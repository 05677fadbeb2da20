// The loader's uploads. Through PyTorch, each small one would cost the training thread several times as much.
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "driver/api.hpp"
#include "python/native/bindings.hpp"

namespace cuev::python {
namespace {

// The target on the GPU, the source in pinned memory, and the size.
using Copy = std::tuple<CUdeviceptr, std::uintptr_t, std::size_t>;

// Returns an event that follows the copies.
Event upload(const std::vector<Copy>& copies, std::uintptr_t handle, int gpu) {
  return on_stream(handle, gpu, [&](CUstream stream) {
    for (const auto& [target, source, bytes] : copies) {
      if (bytes != 0) driver::cuda().upload(target, reinterpret_cast<const void*>(source), bytes, stream);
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
  module.def("upload", upload, "copies"_a, "stream"_a, "gpu"_a);
  module.def("is_idle", is_idle, "stream"_a, "gpu"_a);
}

}  // namespace cuev::python
