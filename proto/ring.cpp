#include "proto/ring.hpp"

#include <algorithm>
#include <cuev/errors.hpp>

#include "support/format.hpp"

namespace cuev::proto {
namespace {

constexpr std::uint64_t kUnsettled = std::uint64_t{1} << 63;

void check_range(const char* what, std::uint64_t value, std::uint64_t least, std::uint64_t most) {
  if (value >= least && value <= most) return;
  throw InvalidArgument(support::format("{} must be from {} to {}, not {}", what, least, most, value));
}

}  // namespace

void RingShape::check() const {
  // Each receive in `latest` mode looks at every slot.
  if (latest) check_range("in latest mode, slots", slots, kSlotsNeverLent + 1, 256);
  check_range("slots", slots, 1, 65536);
  check_range("slot_bytes", slot_bytes, 1, std::uint64_t{1} << 46);
  check_range("metadata_bytes", metadata_bytes, 0, 65536);
}

std::uint64_t Ring::furthest_received(std::uint64_t left_out) const {
  std::uint64_t furthest = 0;
  for (std::uint32_t index = 0; index < kMaxConsumers; ++index) {
    if ((left_out & bit_of(index)) == 0) furthest = std::max(furthest, cursor(index).received.load());
    furthest = std::max(furthest, cursor(index).earlier.load());  // second, since `enter` moves it here
  }
  return furthest;
}

void Ring::enter(std::uint32_t index, std::uint64_t done, std::uint64_t wanted) const {
  header().closed &= ~bit_of(index);
  Cursor& own = cursor(index);
  own.earlier = std::max(own.earlier.load(), own.received.load());
  own.received = 0;
  for (Word& tickets : own.done_with) tickets = 0;
  own.wanted = wanted;
  consumer_entry(index).first = done | kUnsettled;
  consumer_entry(index).done = done;
  ++header().joins;
}

std::optional<std::uint64_t> Ring::settle(std::uint32_t index, std::uint64_t done,
                                          std::uint64_t issued) const {
  std::uint64_t nobody = 0;
  header().first_consumer.compare_exchange_strong(nobody, done);
  std::uint64_t unsettled = done | kUnsettled;
  const std::uint64_t wanted = cursor(index).wanted;
  const std::uint64_t intact = header().oldest_intact;
  const std::uint64_t start = std::max(wanted != 0 && intact != 0 ? wanted : issued + 1, intact);
  consumer_entry(index).first.compare_exchange_strong(unsettled, header().first_consumer == done ? 1 : start);
  const std::uint64_t first = consumer_entry(index).first;
  return first < kUnsettled && occupant(index) == done ? std::optional(first) : std::nullopt;
}

}  // namespace cuev::proto
