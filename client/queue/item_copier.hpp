#pragma once

#include <deque>

#include "client/queue/segment_reader.hpp"

namespace cuev::detail {

// Copies a consumer's items out of their segments, and keeps track of the streams that read them.
class ItemCopier {
 public:
  explicit ItemCopier(const QueueCore& core) : core_(core) {}

  void copy(ClaimedItem& item, std::span<const QueueTarget> targets, CUstream stream);
  // The item is in use until the work that is now on `stream` is done.
  void mark_reads(ClaimedItem& item, CUstream stream);

  // An item stops counting against the queue's limit when it is taken, so a thread that ran far ahead of its
  // stream would fill the memory. This lets the stream catch up, for as long as `backoff` allows.
  void pace(Backoff& backoff) {
    if (queued_bytes_.load(std::memory_order_relaxed) > kMostQueuedBytes) catch_up(backoff);
  }

 private:
  static constexpr std::uint64_t kMostQueuedBytes = 128 << 20;

  struct QueuedRead {
    CompletionMark end;
    std::uint64_t bytes;
  };

  OpenEvent& done_event();
  bool forget_finished_reads();
  void catch_up(Backoff& backoff);

  const QueueCore& core_;
  std::mutex mutex_;
  std::optional<OwnedEvent> done_;
  std::deque<QueuedRead> queued_;
  std::atomic<std::uint64_t> queued_bytes_{0};
};

}  // namespace cuev::detail
