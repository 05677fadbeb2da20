#include "client/local/gpu_context.hpp"

#include <fmt/format.h>
#include "driver/gpus.hpp"

namespace cuev::detail {

GpuContext::GpuContext(CUcontext context, std::uint64_t id)
    : context_(context),
      id_(id),
      device_(Device::from_uuid(driver::uuid_of(driver::current_device()))),
      primary_(driver::current_is_primary()) {
  if (primary_) driver::lasting_primary(driver::current_device());
  Process::get();  // which counts forks from now on
  Process::finish_before_cuda_exits();
}

// A list that only grows needs no lock.
const GpuContext& GpuContext::of(CUcontext context) {
  static std::atomic<const GpuContext*> newest{nullptr};
  const auto find = [](const GpuContext* known, std::uint64_t id) {
    while (known != nullptr && known->id_ != id) known = known->older_;
    return known;
  };
  if (const GpuContext* known = find(newest, driver::id_of(context))) return *known;
  context = driver::base_of(context);
  const std::uint64_t id = driver::id_of(context);
  std::unique_ptr<GpuContext> fresh;
  for (const GpuContext* head = newest;;) {
    if (const GpuContext* known = find(head, id)) return *known;
    if (!fresh) {
      const driver::ContextScope scope(context);
      const driver::RelaxedCaptureScope relaxed;
      fresh.reset(new GpuContext(context, id));
    }
    fresh->older_ = head;
    if (newest.compare_exchange_strong(head, fresh.get())) return *fresh.release();
  }
}

const GpuContext& GpuContext::primary_of(const Device& device) {
  return of(driver::lasting_primary(driver::find_gpu(device.uuid())));
}

const GpuContext& GpuContext::of_stream(CUstream stream) {
  if (CUcontext context = driver::context_of(stream)) return of(context);
  return of(driver::lasting_primary(driver::likeliest_gpu()));
}

std::string GpuContext::describe() const {
  const std::string gpu = fmt::format("GPU {} ({})", device_.visible_ordinal().value_or(-1), device_.uuid());
  return primary_ ? "the primary context of " + gpu
                  : fmt::format("context {} of {}", fmt::ptr(context_), gpu);
}

}  // namespace cuev::detail
