#pragma once

#include <chrono>
#include <functional>

#include <cuev/export.hpp>

namespace cuev {

namespace detail {
class Interrupts;
}

/// Lets a thread's long waits be given up, say for a signal or a stop token.
///
/// While the scope lives, cuev calls that wait on this thread call `check` every 50 to 100 ms. If it throws,
/// the call ends as after a timeout, but with that exception, which must not be a `cuev::Error`. Of nested
/// scopes, the innermost counts.
class CUEV_API InterruptScope {
 public:
  explicit InterruptScope(std::function<void()> check);
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;
  ~InterruptScope();

 private:
  friend class detail::Interrupts;

  std::function<void()> check_;
  std::chrono::steady_clock::time_point next_check_;
  InterruptScope* outer_;
};

}  // namespace cuev
