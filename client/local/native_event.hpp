#pragma once

#include <condition_variable>
#include <cuev/event.hpp>
#include <memory>
#include <mutex>

#include "client/gpu/gpu_context.hpp"

namespace cuev::detail {

// Owns a driver's event, and waits for it in a way that can be given up.
class NativeEvent : public std::enable_shared_from_this<NativeEvent> {
 public:
  // Opens `handle`, or with none creates an event.
  NativeEvent(const GpuContext& context, EventOptions options, const IpcHandle* handle);
  NativeEvent(const NativeEvent&) = delete;
  NativeEvent& operator=(const NativeEvent&) = delete;
  ~NativeEvent();

  [[nodiscard]] CUevent get() const { return event_; }

  [[nodiscard]] bool query() const {
    context_.refuse_if_inherited();
    const driver::RelaxedCaptureScope relaxed;
    const CUresult result = driver::loaded_cuda().event_query.unchecked(event_);
    if (result != CUDA_ERROR_NOT_READY) driver::loaded_cuda().event_query.check(result);
    return result == CUDA_SUCCESS;
  }

  // Returns false at the timeout.
  bool wait(Timeout timeout);

 private:
  bool follow_background_wait(std::uint64_t& wanted, std::chrono::nanoseconds most);
  void wait_in_background();

  const GpuContext& context_;
  EventOptions options_;
  CUevent event_ = nullptr;

  // Background waits are numbered, and run one at a time.
  std::mutex mutex_;
  std::condition_variable changed_;
  std::uint64_t started_ = 0;
  std::uint64_t finished_ = 0;
  CUresult result_ = CUDA_SUCCESS;
};

}  // namespace cuev::detail
