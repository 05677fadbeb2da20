// The time between two records, which any holder can read.
#include <fmt/format.h>
#include "client/event_hold.hpp"

namespace cuev::detail {

proto::Timestamp::Reading EventHold::stamp_of(std::uint64_t ticket) {
  const auto cannot = [&] { return fmt::format("cannot time ticket {} of {}: ", ticket, describe()); };
  if (!stamps_) throw TimingDisabled(cannot() + "timing is off; create the event with timing");
  if (ticket == 0 || ticket > issued())
    throw NotRecorded(cannot() + "there is no such record; record it first");
  if (!query(ticket)) throw NotComplete(cannot() + "it has not completed; synchronize first");
  if (const auto reading = stamps_->of(ticket).read(ticket)) return *reading;
  throw TicketTooOld(fmt::format("{}only the newest {} records keep their times; ask sooner", cannot(),
                                 proto::Timestamp::kCount));
}

Elapsed EventHold::elapsed_time(std::uint64_t start, EventHold& other, std::uint64_t end) {
  const proto::Timestamp::Reading from = stamp_of(start);
  const proto::Timestamp::Reading to = other.stamp_of(end);
  if (from.clock != to.clock) {
    throw InvalidArgument(
        fmt::format("cannot time from ticket {} of {} to ticket {} of {}: their clocks differ; record both "
                    "on one GPU, or both from the host",
                    start, describe(), end, other.describe()));
  }
  return std::chrono::nanoseconds(static_cast<std::int64_t>(to.nanoseconds - from.nanoseconds));
}

}  // namespace cuev::detail
