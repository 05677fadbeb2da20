#pragma once

#include "client/queue/segment_writer.hpp"

namespace cuev::detail {

// The puts of one opening of a queue. Each put has a segment to itself while it copies and waits, so threads
// hold each other up no more than processes do.
class QueueProducer {
 public:
  explicit QueueProducer(QueueCore& core) : core_(core) {}

  // False if the time is up. Without `reports_loss`, that is all that lost consumers lead to.
  bool put(std::span<const QueuePart> parts, CUstream stream, Backoff backoff, bool reports_loss);
  [[nodiscard]] Attempt foresee_put();
  void flush(Backoff backoff);

  // Call it every few seconds, to give up the segments that have been too large since the last call.
  void trim();
  void close() noexcept;

 private:
  using Segment = std::unique_ptr<SegmentWriter>;
  class Loan;

  [[nodiscard]] bool make_room(Segment& segment, SegmentSize item, const std::string& gpu,
                               const Backoff& backoff);
  void retire(Segment segment);

  QueueCore& core_;
  std::atomic<std::uint64_t> known_taken_{0};
  std::atomic<support::Clock::time_point> next_try_to_grow_{};

  std::mutex mutex_;
  std::vector<Segment> idle_;
  std::vector<Segment> retired_;  // until their last copies have run, after which they are quick to unmap
  std::vector<CompletionMark> copies_;  // the last into each GPU segment, while it may be pending
};

}  // namespace cuev::detail
