#pragma once

#include "client/queue/completion_mark.hpp"
#include "client/queue/queue_core.hpp"
#include "client/queue/ring_allocator.hpp"
#include "client/queue/segment_buffer.hpp"
#include "client/queue/segment_size.hpp"

namespace cuev::detail {

// A segment, as its producer has it. For one thread at a time. Once this has gone, the daemon keeps the
// segment until its items have been taken.
class SegmentWriter {
 public:
  // `gpu` is empty for items that are wholly on the host.
  SegmentWriter(QueueCore& core, SegmentSize size, std::string gpu, EventKind kind);
  SegmentWriter(const SegmentWriter&) = delete;
  SegmentWriter& operator=(const SegmentWriter&) = delete;
  ~SegmentWriter() {
    if (gpu_ && !has_pending_copy() && !is_spoiled()) gpu_->mark_unused();
  }

  [[nodiscard]] const std::string& gpu() const { return gpu_uuid_; }
  [[nodiscard]] SegmentSize size() const { return size_; }
  [[nodiscard]] SegmentSize used() const {
    return {published_ - reclaimed_, host_ring_.used(), gpu_ring_.used()};
  }
  [[nodiscard]] bool has_untaken_items() const { return core_.state().entry(index_).taken < published_; }
  // The most that has been used since the last call.
  SegmentSize take_peak() {
    reclaim(true);
    return std::exchange(peak_, used());
  }

  // For a segment that has a GPU.
  [[nodiscard]] CompletionMark end_of_copies() const {
    return CompletionMark::of(**filled_, (*filled_)->state().issued());
  }
  [[nodiscard]] bool has_pending_copy() const { return filled_ && (*filled_)->has_pending_record(); }
  // Whether its GPU memory can no longer be trusted.
  [[nodiscard]] bool is_spoiled() const { return is_spoiled_ || (filled_ && (*filled_)->state().broken()); }

  // Takes back the memory of the oldest items, as far as they have been released. Only `thorough` asks the
  // kernel whether a consumer has died.
  void reclaim(bool thorough);
  [[nodiscard]] bool has_room_for(SegmentSize item) const;

  // Copies an item in, for which there must be room. It counts only once `try_publish` has succeeded.
  void write(std::span<const QueuePart> parts, SegmentSize item, CUstream stream);
  [[nodiscard]] bool try_publish(std::uint64_t& known_taken);

 private:
  [[nodiscard]] proto::Node& node_of(std::uint64_t count) const { return nodes_[count % size_.nodes]; }
  [[nodiscard]] bool is_released(std::uint64_t count, bool thorough) const;
  std::uint64_t write_to_gpu(std::span<const QueuePart> parts, proto::PartRecord* records,
                             std::uint64_t offset, CUstream stream);

  QueueCore& core_;
  SegmentSize size_;
  std::string gpu_uuid_;
  SegmentBuffer host_;
  std::byte* host_data_;
  proto::Node* nodes_;
  std::optional<SegmentBuffer> gpu_;
  std::byte* gpu_data_ = nullptr;
  std::optional<OwnedEvent> filled_;
  std::uint32_t index_ = 0;

  RingAllocator host_ring_{size_.host};
  RingAllocator gpu_ring_{size_.gpu};
  std::uint64_t published_ = 0;
  std::uint64_t reclaimed_ = 0;
  SegmentSize peak_;
  bool is_spoiled_ = false;
};

}  // namespace cuev::detail
