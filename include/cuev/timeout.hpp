#pragma once

#include <chrono>

#include <cuev/errors.hpp>

namespace cuev {

/// How long a call may wait. Converts from any `std::chrono` duration: a negative one means "do not wait",
/// and one too long to count in nanoseconds means "for ever".
class Timeout {
 public:
  /// Waits for ever.
  constexpr Timeout() = default;

  template <class Rep, class Period>
  constexpr Timeout(std::chrono::duration<Rep, Period> duration) {
    const double count = std::chrono::duration<double, std::nano>(duration).count();
    constexpr double longest = 9e18;
    if (count >= longest) return;
    if (count <= 0) {
      duration_ = {};
    } else if (count > 0) {
      duration_ = std::chrono::nanoseconds(static_cast<std::chrono::nanoseconds::rep>(count));
    } else {
      throw InvalidArgument("the timeout is not a number; pass a duration, or none to wait for ever");
    }
  }

  /// The length; `nanoseconds::max()` stands for ever.
  [[nodiscard]] constexpr std::chrono::nanoseconds duration() const { return duration_; }

 private:
  std::chrono::nanoseconds duration_ = std::chrono::nanoseconds::max();
};

/// How a thread passes the time while it waits for a ticket.
enum class WaitPolicy {
  sleep,  ///< Spins briefly, then sleeps.
  spin,   ///< Never sleeps: the lowest latency, for a whole core.
};

}  // namespace cuev
