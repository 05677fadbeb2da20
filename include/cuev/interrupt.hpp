#pragma once

#include <chrono>
#include <functional>
#include <stop_token>

#include <cuev/export.hpp>

namespace cuev {

namespace detail {
class Interrupts;
}

/// Lets a thread's long waits be given up, say for a signal, or by another thread.
///
/// While the scope lives, cuev calls that wait on this thread call `check` every 50 to 100 ms. If it throws,
/// the call ends as after a timeout, but with that exception, which must not be a `cuev::Error`. Of nested
/// scopes, the innermost counts.
class CUEV_API InterruptScope {
 public:
  explicit InterruptScope(std::function<void()> check);

  /// Once a stop is requested, this thread's waits throw `Cancelled`. A wait for a ticket or a channel is
  /// woken at once, and a request to the daemon within 100 ms.
  explicit InterruptScope(std::stop_token stop);

  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;
  ~InterruptScope();

 private:
  friend class detail::Interrupts;

  std::function<void()> check_;
  std::stop_token stop_;
  std::chrono::steady_clock::time_point next_check_;
  InterruptScope* outer_;
};

}  // namespace cuev
