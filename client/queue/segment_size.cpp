#include "client/queue/segment_size.hpp"

#include <array>

#include "proto/queue.hpp"
#include "support/format.hpp"
#include "support/round_up.hpp"

namespace cuev::detail {
namespace {

constexpr std::uint64_t kHostAlignment = 64;
constexpr std::uint64_t kGpuAlignment = 256;
// The GPU's figure is the driver's unit of allocation.
constexpr SegmentSize kSmallestSegment{.nodes = 512, .host = 128 << 10, .gpu = 2 << 20};
constexpr std::array kSegmentAmounts{&SegmentSize::nodes, &SegmentSize::host, &SegmentSize::gpu};

}  // namespace

std::uint64_t SegmentSize::ring_offset() const {
  return sizeof(proto::SegmentHeader) + nodes * sizeof(proto::Node);
}

std::uint64_t size_of_records(std::size_t parts) {
  return support::round_up(parts * sizeof(proto::PartRecord), kHostAlignment);
}

// An empty part on a GPU takes some room there, so that its item has that GPU.
std::uint64_t size_of_part(const QueuePart& part) {
  return part.on_gpu ? support::round_up(std::max<std::size_t>(part.size, 1), kGpuAlignment)
                     : support::round_up(part.size, kHostAlignment);
}

SegmentSize size_of_item(std::span<const QueuePart> parts) {
  SegmentSize size{.nodes = 1, .host = size_of_records(parts.size())};
  for (const QueuePart& part : parts) {
    if ((part.data == nullptr && part.size != 0) || part.size > PTRDIFF_MAX)
      throw InvalidArgument(support::format("a part of {} bytes cannot lie at {}", part.size, part.data));
    (part.on_gpu ? size.gpu : size.host) += size_of_part(part);
  }
  return size;
}

// A ring that is at most half full always has an unbroken run for the next item. A lone item gets a little to
// spare, so that the next need not be as small.
std::optional<SegmentSize> next_segment_size(SegmentSize old, SegmentSize used, SegmentSize item,
                                             std::uint64_t most) {
  SegmentSize least;
  SegmentSize size;
  for (const auto amount : kSegmentAmounts) {
    const std::uint64_t unit = kSmallestSegment.*amount;
    const std::uint64_t needed = item.*amount;
    if (needed == 0 && amount == &SegmentSize::gpu) continue;
    least.*amount = support::round_up(std::max<std::uint64_t>(needed, 1), unit);
    const std::uint64_t wanted = used.nodes == 0 ? needed + needed / 8 : 2 * (used.*amount + needed);
    size.*amount = std::max({support::round_up(wanted, unit), least.*amount, old.*amount});
  }
  if (least.bytes() > most) return std::nullopt;
  while (size.bytes() > most) {
    for (const auto amount : kSegmentAmounts) {
      const std::uint64_t unit = kSmallestSegment.*amount;
      size.*amount = std::max(size.*amount / 4 * 3 / unit * unit, least.*amount);
    }
  }
  return size;
}

bool is_oversized(SegmentSize size, SegmentSize peak) {
  return std::ranges::any_of(kSegmentAmounts, [&](const auto amount) {
    return size.*amount > kSmallestSegment.*amount && size.*amount / 8 > peak.*amount;
  });
}

}  // namespace cuev::detail
