#pragma once

#include "client/process/fork.hpp"
#include "client/queue/completion_mark.hpp"
#include "client/queue/queue_core.hpp"
#include "client/queue/segment_buffer.hpp"

namespace cuev::detail {

// A segment, as a consumer has it. It keeps the memory whatever becomes of the producer. Thread-safe.
class SegmentReader {
 public:
  enum class Data { complete, pending, lost };

  // Throws `NotFound` if the segment has gone.
  SegmentReader(const QueueCore& core, std::uint64_t buffer);

  [[nodiscard]] std::uint64_t buffer() const { return host_->object(); }
  [[nodiscard]] std::uint64_t producer() const { return header_.producer; }
  [[nodiscard]] std::span<proto::Node> nodes() const { return nodes_; }
  [[nodiscard]] std::optional<Device> device() const { return gpu_ ? (*gpu_)->device() : std::nullopt; }

  // For an item that is still offered. About any other the answer means nothing.
  [[nodiscard]] Data data_of(const proto::Node& node) const;

  // `map_gpu` starts CUDA, and must come before `part`.
  [[nodiscard]] bool is_mapped() const { return !gpu_ || gpu_data_ != nullptr; }
  void map_gpu() { gpu_data_ = gpu_->map(); }
  void pin() { host_.pin(); }

  [[nodiscard]] QueuePart part(const proto::Node& node, std::size_t index) const;

 private:
  std::shared_ptr<Session> session_;
  SegmentBuffer host_;
  std::byte* host_data_;
  proto::SegmentHeader header_;
  std::span<proto::Node> nodes_;
  std::optional<SegmentBuffer> gpu_;
  std::atomic<std::byte*> gpu_data_{nullptr};
};

// An item that this process has taken. The destructor gives its memory back to the producer.
struct ClaimedItem {
  ClaimedItem(std::shared_ptr<SegmentReader> its_segment, proto::Node& its_node)
      : segment(std::move(its_segment)), node(its_node) {}
  ClaimedItem(const ClaimedItem&) = delete;
  ClaimedItem& operator=(const ClaimedItem&) = delete;
  ~ClaimedItem();

  std::shared_ptr<SegmentReader> segment;
  proto::Node& node;
  std::optional<CompletionMark> end_of_reads;  // by streams
  ForkGeneration generation;
};

}  // namespace cuev::detail
