// How large a producer's segments are.
#pragma once

#include <cuev/queue.hpp>

namespace cuev::detail {

// An amount of each thing that a segment has.
struct SegmentSize {
  std::uint64_t nodes = 0;
  std::uint64_t host = 0;  // bytes
  std::uint64_t gpu = 0;

  // Where the host ring begins in its buffer.
  [[nodiscard]] std::uint64_t ring_offset() const;
  // All of its shared memory.
  [[nodiscard]] std::uint64_t bytes() const { return ring_offset() + host + gpu; }
};

// What the list of an item's parts takes of the host ring, and what a part takes of its own ring.
std::uint64_t size_of_records(std::size_t parts);
std::uint64_t size_of_part(const QueuePart& part);

// What an item takes. Throws `InvalidArgument` for a part with no address.
SegmentSize size_of_item(std::span<const QueuePart> parts);

// For the segment that follows one of `old` size, which has no room for `item` with `used` in flight. None if
// even the item alone would take more than `most` bytes.
std::optional<SegmentSize> next_segment_size(SegmentSize old, SegmentSize used, SegmentSize item,
                                             std::uint64_t most);

// Whether a smaller segment would do for what has been in flight.
bool is_oversized(SegmentSize size, SegmentSize peak);

}  // namespace cuev::detail
