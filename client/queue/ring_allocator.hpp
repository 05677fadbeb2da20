#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

namespace cuev::detail {

// Gives out unbroken runs of a ring of bytes, which come back in the same order. A position counts on through
// the laps.
class RingAllocator {
 public:
  explicit RingAllocator(std::uint64_t capacity) : capacity_(capacity) {}

  // The position at which a run would begin. It is taken only by `take_up_to`.
  [[nodiscard]] std::optional<std::uint64_t> find(std::uint64_t bytes) const {
    if (bytes == 0) return head_;
    if (bytes > capacity_) return std::nullopt;
    const std::uint64_t left_in_lap = capacity_ - offset_of(head_);
    const std::uint64_t start = bytes <= left_in_lap ? head_ : head_ + left_in_lap;
    return start + bytes - tail_ <= capacity_ ? std::optional(start) : std::nullopt;
  }

  void take_up_to(std::uint64_t position) { head_ = position; }
  void free_up_to(std::uint64_t position) { tail_ = position; }
  // Starting again at the front keeps a quiet queue in a few pages.
  void free_all() { head_ = tail_ = 0; }

  [[nodiscard]] std::uint64_t offset_of(std::uint64_t position) const {
    return position % std::max<std::uint64_t>(capacity_, 1);
  }
  [[nodiscard]] std::uint64_t used() const { return head_ - tail_; }

 private:
  std::uint64_t capacity_;
  std::uint64_t head_ = 0;
  std::uint64_t tail_ = 0;
};

}  // namespace cuev::detail
