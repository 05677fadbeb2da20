#pragma once

#include "tests/chaos/board.hpp"
#include "tests/chaos/checks.hpp"

namespace cuev::chaos {

// What has become of each recent item, in memory that all share. Ids rise from 1.
class QueueLedger {
 public:
  std::uint64_t begin_item() {
    const std::uint64_t id = ++last_id_;
    entry(id) = id << kFlagBits;
    return id;
  }
  [[nodiscard]] std::uint64_t last_id() const { return last_id_; }

  // Its put has returned, and so has a flush if it has GPU data.
  void note_sent(std::uint64_t id) { entry(id) |= kSent; }

  void note_taken(std::uint64_t id) {
    const std::uint64_t before = entry(id).fetch_or(kTaken);
    require(before >> kFlagBits == id, "item {} was never put, or has been held up for too long", id);
    require((before & kTaken) == 0, "item {} was delivered twice", id);
  }

  [[nodiscard]] bool is_missing(std::uint64_t id) { return entry(id) == (id << kFlagBits | kSent); }

 private:
  static constexpr std::uint64_t kSent = 1;
  static constexpr std::uint64_t kTaken = 2;
  static constexpr int kFlagBits = 2;

  Count& entry(std::uint64_t id) { return entries_[id % entries_.size()]; }

  Count last_id_;
  std::array<Count, 1 << 22> entries_;  // far more than are put between two audits
};

}  // namespace cuev::chaos
