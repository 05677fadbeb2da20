#pragma once

#include "client/base/spin_lock.hpp"
#include "client/trace/trace_callbacks.hpp"

namespace cuev::detail {

// The lock of a producer or a consumer. `on_trace` callbacks may use the end, so they run after the unlock.
class EndLock {
 public:
  void lock() {
    lock_.lock();
    TraceDeferral::begin();
  }

  bool try_lock() {
    if (!lock_.try_lock()) return false;
    TraceDeferral::begin();
    return true;
  }

  void unlock() {
    lock_.unlock();
    TraceDeferral::end();
  }

  [[nodiscard]] std::unique_lock<EndLock> take(bool may_wait) {
    return may_wait ? std::unique_lock(*this) : std::unique_lock(*this, std::try_to_lock);
  }

 private:
  SpinLock lock_;
};

}  // namespace cuev::detail
