#pragma once

#include <atomic>
#include <cstdint>

#include "support/deadline.hpp"

namespace cuev::detail {

// Keeps other threads out of `record` while the process exits, since ending inside it breaks the event.
// It opens again by itself, because a static destructor may be waiting to join one of those threads.
class ExitGate {
 public:
  void close_until(support::Clock::time_point time) {
    this_thread_is_exiting = true;
    opens_ = time;
  }

  [[nodiscard]] bool holds_this_thread() const {
    const auto opens = opens_.load();
    return opens != support::Clock::time_point{} && !this_thread_is_exiting && support::Clock::now() < opens;
  }

  // Calls `enter` unless the gate holds this thread. Either this sees the gate closed, or the exiting thread
  // sees `passing` or what `enter` did, if it looks in that order. Backing out afterwards would not do, since
  // the process could end first.
  template <class Enter>
  [[nodiscard]] bool try_pass(std::atomic<std::uint32_t>& passing, Enter enter) const {
    if (holds_this_thread()) return false;  // or threads that keep trying could keep the count up
    ++passing;
    const bool has_entered = !holds_this_thread() && enter();
    --passing;
    return has_entered;
  }

  void reset() { opens_ = support::Clock::time_point{}; }

 private:
  static inline thread_local bool this_thread_is_exiting = false;
  std::atomic<support::Clock::time_point> opens_{};
};

inline constinit ExitGate exit_gate;

}  // namespace cuev::detail
