#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>

namespace cuev::support {

using Clock = std::chrono::steady_clock;

class Deadline {
 public:
  // Saturates, so `nanoseconds::max()` never passes.
  explicit Deadline(std::chrono::nanoseconds length, Clock::time_point start = Clock::now())
      : end_(start + std::min(length, Clock::time_point::max() - start)) {}

  [[nodiscard]] bool passed(Clock::time_point now = Clock::now()) const { return now >= end_; }

  // The time left, but no more than `most`.
  [[nodiscard]] std::chrono::nanoseconds left(std::chrono::nanoseconds most = std::chrono::nanoseconds::max(),
                                              Clock::time_point now = Clock::now()) const {
    return std::clamp<std::chrono::nanoseconds>(end_ - now, {}, most);
  }

  // The same, rounded up for `poll`.
  [[nodiscard]] int poll_timeout(std::chrono::milliseconds most) const {
    return static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(left(most)).count());
  }

 private:
  Clock::time_point end_;
};

inline double seconds(std::chrono::nanoseconds length) {
  return std::chrono::duration<double>(length).count();
}

inline std::uint64_t milliseconds(std::chrono::nanoseconds length) {
  return std::chrono::duration_cast<std::chrono::duration<std::uint64_t, std::milli>>(length).count();
}

}  // namespace cuev::support
