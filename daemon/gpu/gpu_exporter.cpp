#include "daemon/gpu/gpu_exporter.hpp"

#include <bit>
#include <cuev/errors.hpp>

#include "driver/gpus.hpp"
#include "driver/memory.hpp"
#include "support/format.hpp"

namespace cuev::daemon {
namespace {

using driver::cuda;

bool destroy_if_complete(CUevent event) {
  if (cuda().event_query.unchecked(event) == CUDA_ERROR_NOT_READY) return false;
  cuda().event_destroy.unchecked(event);
  return true;
}

}  // namespace

GpuExporter::GpuExporter(const std::string& gpu, DriverFiles& files)
    : files_(files), context_(driver::find_gpu(gpu)), scope_(context_.get()) {
  // The daemon runs no kernel of its own, and these reserves are half of a context's GPU memory.
  for (const CUlimit limit : {CU_LIMIT_STACK_SIZE, CU_LIMIT_MALLOC_HEAP_SIZE, CU_LIMIT_PRINTF_FIFO_SIZE}) {
    cuda().ctx_set_limit.unchecked(limit, 0);
  }
}

GpuExporter::Event GpuExporter::create_event() {
  driver::require(context_.device(), driver::Capability::interprocess_events);
  if (live_ + pending_.size() >= kMaxEvents) std::erase_if(pending_, destroy_if_complete);
  if (live_ + pending_.size() >= kMaxEvents) {
    throw LimitExceeded(support::format(
        "the driver allows {} ipc events on {}, and {} are in use and {} broken; close some, or "
        "use counters (create_counter)",
        kMaxEvents, driver::uuid_of(context_.device()), live_, pending_.size()));
  }
  if (has_file_) return export_new_event();
  files_.before_first_event();
  Event first{};
  try {
    first = export_new_event();
  } catch (const CudaError&) {
    files_.after_first_event();
    throw;
  }
  files_.after_first_event();
  has_file_ = true;
  return first;
}

GpuExporter::Event GpuExporter::export_new_event() {
  CUevent event = nullptr;
  cuda().event_create(&event, CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING);
  CUipcEventHandle handle{};
  const CUresult exported = cuda().ipc_get_event_handle.unchecked(&handle, event);
  if (exported != CUDA_SUCCESS) cuda().event_destroy.unchecked(event);
  cuda().ipc_get_event_handle.check(exported);
  ++live_;
  return {event, std::bit_cast<IpcHandle>(handle)};
}

void GpuExporter::destroy_event(CUevent event) {
  --live_;
  if (!destroy_if_complete(event)) pending_.push_back(event);
}

support::UniqueFd GpuExporter::allocate(std::size_t bytes) const {
  return driver::allocate_shareable(context_.device(), bytes);
}

}  // namespace cuev::daemon
