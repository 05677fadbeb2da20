#include "client/gpu/gpu_context.hpp"

#include "client/process/exit.hpp"
#include "driver/gpus.hpp"
#include "support/format.hpp"
#include "support/grow_only_list.hpp"
#include "support/never_destroyed.hpp"

namespace cuev::detail {
namespace {

constinit support::NeverDestroyed<support::GrowOnlyList<GpuContext>> known_contexts;

}  // namespace

GpuContext::GpuContext(CUcontext context, std::uint64_t id)
    : context_(context),
      id_(id),
      device_(Device::from_uuid(driver::uuid_of(driver::current_device()))),
      primary_(driver::current_is_primary()) {
  if (primary_) driver::lasting_primary(driver::current_device());
  prepare_for_exit_before_cuda();
}

const GpuContext& GpuContext::of(CUcontext context) {
  const auto has_id = [](std::uint64_t id) {
    return [id](const GpuContext& known) { return known.id_ == id; };
  };
  if (const GpuContext* known = known_contexts->find(has_id(driver::id_of(context)))) return *known;
  context = driver::base_of(context);
  const std::uint64_t id = driver::id_of(context);
  return known_contexts->find_or_add(has_id(id), [&] {
    const driver::ContextScope scope(context);
    const driver::RelaxedCaptureScope relaxed;
    return GpuContext(context, id);
  });
}

const GpuContext& GpuContext::primary_of(const Device& device) {
  return of(driver::lasting_primary(driver::find_gpu(device.uuid())));
}

const GpuContext& GpuContext::of_stream(CUstream stream) {
  if (CUcontext context = driver::context_of(stream)) return of(context);
  return of(driver::lasting_primary(driver::likeliest_gpu()));
}

std::string GpuContext::describe() const {
  const std::string gpu =
      support::format("GPU {} ({})", device_.visible_ordinal().value_or(-1), device_.uuid());
  return primary_ ? "the primary context of " + gpu
                  : support::format("context {} of {}", fmt::ptr(context_), gpu);
}

}  // namespace cuev::detail
