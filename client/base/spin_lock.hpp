#pragma once

#include <atomic>
#include <mutex>
#include <thread>

#include "client/base/cpu_relax.hpp"

namespace cuev::detail {

// For sections that are nearly always short, where a mutex's two atomic operations would be most of the cost.
// This has one.
class SpinLock {
 public:
  void lock() {
    for (int looks = 0; held_.exchange(true, std::memory_order_acquire);) {
      while (held_.load(std::memory_order_relaxed)) pause(looks);
    }
  }

  bool try_lock() { return !held_.exchange(true, std::memory_order_acquire); }
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  // A holder that takes long has lost its core, perhaps to this very thread.
  static void pause(int& looks) {
    if (looks == kLooksBeforeSleeping) return std::this_thread::sleep_for(std::chrono::microseconds(20));
    ++looks;
    relax_cpu();
  }

  static constexpr int kLooksBeforeSleeping = 200;
  std::atomic<bool> held_{false};
};

}  // namespace cuev::detail
