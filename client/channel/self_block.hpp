#pragma once

#include <atomic>
#include <chrono>

#include "client/base/thread_tag.hpp"
#include "client/wait/backoff.hpp"

namespace cuev::detail {

// An end that holds every slot can go on only if another thread gives one back. This tells such a pipeline
// from a deadlock, by whether another thread has ever had one of the end's slots or messages.
class SelfBlock {
 public:
  // A pipeline's other thread needs time to show itself, and a caller with a timeout has said how much.
  static bool has_waited_too_long(const Backoff& backoff) {
    return backoff.waited() >= std::chrono::seconds(10) && backoff.is_endless();
  }

  void note_taken() { taker_.store(thread_tag(), std::memory_order_relaxed); }
  void note_use() {
    if (taker_.load(std::memory_order_relaxed) != thread_tag())
      is_pipeline_.store(true, std::memory_order_relaxed);
  }
  [[nodiscard]] bool is_pipeline() const { return is_pipeline_.load(std::memory_order_relaxed); }

 private:
  std::atomic<const void*> taker_{nullptr};
  std::atomic<bool> is_pipeline_{false};
};

}  // namespace cuev::detail
