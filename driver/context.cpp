#include "driver/context.hpp"

namespace cuev::driver {

CUcontext current_context() {
  CUcontext context = nullptr;
  if (cuda().ctx_get_current.unchecked(&context) != CUDA_SUCCESS) {
    start();
    cuda().ctx_get_current(&context);
  }
  return context;
}

bool primary_is_active(CUdevice device) {
  unsigned flags = 0;
  int active = 0;
  cuda().primary_get_state(device, &flags, &active);
  return active != 0;
}

PrimaryContext::PrimaryContext(CUdevice device) : device_(device) {
  cuda().primary_retain(&context_, device);
}

PrimaryContext::~PrimaryContext() { loaded_cuda().primary_release.unchecked(device_); }

ContextScope::ContextScope(CUcontext context) : pushed_(current_context() != context) {
  if (pushed_) cuda().ctx_push(context);
}

ContextScope::~ContextScope() {
  CUcontext popped = nullptr;
  if (pushed_) loaded_cuda().ctx_pop.unchecked(&popped);
}

RelaxedCaptureScope::RelaxedCaptureScope() { loaded_cuda().exchange_capture_mode.unchecked(&mode_); }

RelaxedCaptureScope::~RelaxedCaptureScope() { loaded_cuda().exchange_capture_mode.unchecked(&mode_); }

std::uint64_t id_of(CUcontext context) {
  unsigned long long id = 0;
  cuda().ctx_get_id(context, &id);
  return id;
}

}  // namespace cuev::driver
