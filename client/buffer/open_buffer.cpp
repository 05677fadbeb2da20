#include "client/buffer/open_buffer.hpp"

#include "client/event/monitor/broken_wait_monitor.hpp"
#include "client/gpu/pinned_mapping.hpp"
#include "client/process/deferred_deleter.hpp"
#include "client/process/exit.hpp"
#include "driver/gpus.hpp"
#include "support/format.hpp"

namespace cuev::detail {
namespace {

bool is_active(CUcontext context) {
  unsigned long long id = 0;
  return context != nullptr && driver::cuda().ctx_get_id.unchecked(context, &id) == CUDA_SUCCESS;
}

// Memory that every GPU can use, but whose own destructor waits for only one context.
class UsedByAnyGpu {
 public:
  UsedByAnyGpu(std::shared_ptr<void> memory, CUdevice home) : memory_(std::move(memory)), home_(home) {}
  UsedByAnyGpu(const UsedByAnyGpu&) = delete;
  UsedByAnyGpu& operator=(const UsedByAnyGpu&) = delete;
  ~UsedByAnyGpu() {
    try {
      for (const CUdevice gpu : driver::gpus_in_use()) {
        // A stream that is stuck for good would keep the memory of every GPU mapped, and not only of its own.
        if (gpu != home_ && !BrokenWaitMonitor::get().has_stuck_stream()) driver::await_work_on(gpu);
      }
    } catch (const std::exception&) {
      return;  // CUDA has shut down
    }
  }

 private:
  std::shared_ptr<void> memory_;
  CUdevice home_;
};

}  // namespace

void* OpenBuffer::data() {
  if (void* mapped = data_) return mapped;
  const std::lock_guard lock(mapping_);
  map_locked();
  return data_;
}

void OpenBuffer::map_locked() {
  require_open();
  if (data_ != nullptr) return;
  try {
    if (gpu().empty()) {
      host_memory_ = std::make_shared<support::Mapping>(support::map_shared(fd_.get(), 0, size()));
      data_ = host_memory_->get_address();
    } else {
      home_ = driver::find_gpu(gpu());
      auto mapping = std::make_shared<driver::GpuMapping>(*home_, fd_.get(), size());
      prepare_for_exit_before_cuda();
      data_ = reinterpret_cast<void*>(mapping->address());
      context_id_ = mapping->context_id();
      cuda_memory_ = std::move(mapping);
    }
  } catch (const Error&) {
    rethrow_with("cannot map " + describe());
  }
  fd_.reset();
}

std::shared_ptr<const void> OpenBuffer::keep_mapped() {
  if (!gpu().empty()) return nullptr;
  const std::lock_guard lock(mapping_);
  map_locked();
  return {host_memory_, host_memory_->get_address()};
}

// A pinning ends with its context, as in a device reset.
bool OpenBuffer::is_pinned() const {
  const auto* pinning = static_cast<const PinnedMapping*>(cuda_memory_.get());
  return pinning != nullptr && pinning->registration().fate_of_context() != driver::Fate::destroyed;
}

void OpenBuffer::pin() {
  if (!gpu().empty()) {
    throw InvalidArgument(support::format("{} is on a GPU; only host buffers need pinning", describe()));
  }
  const std::lock_guard lock(mapping_);
  map_locked();
  if (is_pinned()) return;
  try {
    std::optional<driver::PrimaryContext> primary;
    CUcontext context = driver::current_context();
    // A reset leaves its context current, though unusable until somebody retains it.
    if (home_ && !is_active(context)) context = primary.emplace(*home_).get();
    if (context == nullptr) context = primary.emplace(driver::likeliest_gpu()).get();
    context = driver::base_of(context);
    const driver::ContextScope scope(context);
    const std::uint64_t id = driver::id_of(context);
    home_ = driver::current_device();
    auto ended = std::exchange(cuda_memory_, std::make_shared<PinnedMapping>(host_memory_));
    DeferredDeleter::get().dispose(std::move(ended), std::exchange(context_id_, id));
  } catch (const Error&) {
    rethrow_with("cannot pin " + describe());
  }
}

void OpenBuffer::close() noexcept {
  if (!mark_closed()) return;
  try {
    const std::lock_guard lock(mapping_);
    data_ = nullptr;
    fd_.reset();
    host_memory_ = {};
    if (cuda_memory_ && is_unused_) {
      static_cast<driver::GpuMapping*>(cuda_memory_.get())->mark_unused();
      DeferredDeleter::get().dispose(std::move(cuda_memory_), context_id_);
    } else if (cuda_memory_) {
      DeferredDeleter::get().dispose(
          std::make_shared<UsedByAnyGpu>(std::move(cuda_memory_), home_.value_or(0)), context_id_);
    }
    session().send_close(id(), false);  // last, so that freeing the pages falls to the daemon
  } catch (const std::exception&) {
    return;  // out of memory: everything goes back when this process ends
  }
}

void OpenBuffer::close_inherited() noexcept {
  // If the fork caught another thread in the middle of mapping, the lock stays held and the members are
  // unsafe.
  const std::unique_lock lock(mapping_, std::try_to_lock);
  if (!mark_closed() || !lock) return;
  fd_.reset();
  host_memory_ = {};
}

}  // namespace cuev::detail
