#pragma once

#include <atomic>
#include <cuev/interrupt.hpp>

#include "support/deadline.hpp"

namespace cuev::detail {

// The side of `InterruptScope` that waits see.
class Interrupts {
 public:
  static constexpr std::chrono::nanoseconds kInterval = std::chrono::milliseconds(50);

  // Whether this thread has a scope.
  static bool wanted();

  // That of the thread's scope, for a sleep to be woken by.
  static std::stop_token stop_token();

  // Throws `Cancelled` if a stop has been requested.
  static void check_stop();

  // Does that, runs the library's check, and runs the thread's if it is due. That is the user's code: hold no
  // lock, and expect any exception.
  enum class When { if_due, at_once };
  static void check(support::Clock::time_point now = support::Clock::now(), When when = When::if_due);

  // Lets a higher layer end any thread's wait, by throwing.
  static inline std::atomic<void (*)()> library_check{nullptr};
};

}  // namespace cuev::detail
