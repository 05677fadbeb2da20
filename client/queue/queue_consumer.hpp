#pragma once

#include <deque>

#include "client/queue/segment_reader.hpp"

namespace cuev::detail {

// Finds and claims items for one opening of a queue.
class QueueConsumer {
 public:
  using Item = std::unique_ptr<ClaimedItem>;

  explicit QueueConsumer(QueueCore& core) : core_(core) {}

  // Claims the oldest item that is complete, if there is one. It may have to ask the daemon for a segment.
  Attempt try_take(Item& item);
  // What that would come to. None if another thread is in the way, which only happens without `may_wait`.
  [[nodiscard]] std::optional<Attempt> foresee_take(bool may_wait);

  // It will be the next to be taken.
  void put_back(Item item);
  [[nodiscard]] std::size_t items_put_back() const { return items_put_back_; }

  // Lets go of the segments that the daemon has.
  void trim();
  void close() noexcept;

 private:
  struct KnownEntry {
    std::shared_ptr<SegmentReader> segment;
    std::uint64_t least_number = 0;  // an entry's numbers only rise, so this spares most looks at it
  };

  struct Finding {
    enum class What { nothing, pending, unopened_segment, item, lost_item };

    What what = What::nothing;
    std::uint32_t index = 0;
    std::uint64_t buffer = 0;
    proto::QueueHead head = {};
  };

  [[nodiscard]] Finding find_next();
  [[nodiscard]] Finding find_oldest(std::uint64_t newest, std::span<const std::uint64_t> passed_over);
  void open_segment(const Finding& finding, std::unique_lock<std::mutex>& lock);

  QueueCore& core_;
  std::mutex mutex_;
  std::vector<KnownEntry> entries_;
  std::deque<Item> put_back_;
  std::atomic<std::size_t> items_put_back_{0};
};

}  // namespace cuev::detail
