#pragma once

#include <cstdint>

#include "driver/api.hpp"

namespace cuev::driver {

// The calling thread's context, or null. Starts CUDA.
CUcontext current_context();

bool primary_is_active(CUdevice device);

// Holds a GPU's primary context, and creates it if nobody has.
class PrimaryContext {
 public:
  explicit PrimaryContext(CUdevice device);
  PrimaryContext(const PrimaryContext&) = delete;
  PrimaryContext& operator=(const PrimaryContext&) = delete;
  ~PrimaryContext();

  [[nodiscard]] CUcontext get() const { return context_; }
  [[nodiscard]] CUdevice device() const { return device_; }

 private:
  CUdevice device_;
  CUcontext context_ = nullptr;
};

// Makes a context current for a scope, and then puts back the caller's.
class ContextScope {
 public:
  explicit ContextScope(CUcontext context);
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope();

 private:
  bool pushed_;
};

// Lets this thread make set-up calls that would otherwise spoil a graph capture under way elsewhere.
class RelaxedCaptureScope {
 public:
  RelaxedCaptureScope();
  RelaxedCaptureScope(const RelaxedCaptureScope&) = delete;
  RelaxedCaptureScope& operator=(const RelaxedCaptureScope&) = delete;
  ~RelaxedCaptureScope();

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

// One life of a context: a handle comes back after a reset, but an id never does.
std::uint64_t id_of(CUcontext context);

// Runs clean-up in `context`, unless the context has been reset since it had `id`, which frees everything.
template <class CleanUp>
void clean_up_in(CUcontext context, std::uint64_t id, CleanUp clean_up) noexcept {
  const Api& api = loaded_cuda();
  unsigned long long now = 0;
  if (api.ctx_get_id.unchecked(context, &now) != CUDA_SUCCESS || now != id) return;
  if (api.ctx_push.unchecked(context) != CUDA_SUCCESS) return;
  const RelaxedCaptureScope relaxed;
  clean_up(api);
  api.ctx_pop.unchecked(&context);
}

}  // namespace cuev::driver
