#include "client/buffer_hold.hpp"

#include "driver/gpus.hpp"
#include "support/text.hpp"

namespace cuev::detail {
namespace {

// Where a thread with no context should pin: a GPU that the process already uses, else GPU 0, as CUDA would.
CUdevice gpu_in_use() {
  const auto gpus = driver::visible_gpus();
  if (gpus.empty()) throw InvalidArgument("this process can see no GPU; use the buffer unpinned");
  const auto active = std::find_if(gpus.begin(), gpus.end(), [](const auto& gpu) {
    return driver::primary_is_active(driver::find_gpu(gpu));
  });
  return driver::find_gpu(active != gpus.end() ? *active : gpus.front());
}

}  // namespace

void* BufferHold::data() {
  if (void* mapped = data_) return mapped;
  const std::lock_guard lock(mapping_);
  map_locked();
  return data_;
}

void BufferHold::map_locked() {
  require_open();
  if (data_ != nullptr) return;
  try {
    if (granted().gpu.empty()) {
      host_memory_ = support::map_shared(fd_.get(), 0, size());
      data_ = host_memory_.get_address();
    } else {
      auto mapping = std::make_shared<driver::GpuMapping>(driver::find_gpu(granted().gpu), fd_.get(), size());
      Process::finish_before_cuda_exits();
      data_ = reinterpret_cast<void*>(mapping->address());
      cuda_memory_ = std::move(mapping);
    }
  } catch (const Error&) {
    rethrow_with("cannot map " + describe());
  }
  fd_.reset();
}

void BufferHold::pin() {
  if (!granted().gpu.empty()) {
    throw InvalidArgument(support::concat(describe(), " is on a GPU; only host buffers need pinning"));
  }
  const std::lock_guard lock(mapping_);
  map_locked();
  if (cuda_memory_) return;
  try {
    std::optional<driver::PrimaryContext> primary;
    CUcontext context = driver::current_context();
    const driver::ContextScope scope(context != nullptr ? context : primary.emplace(gpu_in_use()).get());
    cuda_memory_ = std::make_shared<PinnedMapping>(host_memory_);
  } catch (const Error&) {
    rethrow_with("cannot pin " + describe());
  }
}

void BufferHold::close() noexcept {
  if (!mark_closed()) return;
  try {
    const std::lock_guard lock(mapping_);
    data_ = nullptr;
    fd_.reset();
    host_memory_ = {};
    Process::get().janitor().dispose(std::move(cuda_memory_));
    session().send_close(id(), false);  // last, so that freeing the pages falls to the daemon
  } catch (const std::exception&) {
    return;  // out of memory: everything goes back when this process ends
  }
}

void BufferHold::close_inherited() noexcept {
  // If the fork caught another thread in the middle of mapping, the lock stays held and the members are
  // unsafe.
  const std::unique_lock lock(mapping_, std::try_to_lock);
  if (!mark_closed() || !lock) return;
  fd_.reset();
  host_memory_ = {};
}

}  // namespace cuev::detail
