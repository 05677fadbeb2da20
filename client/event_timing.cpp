// The time between two records, which any holder can read.
#include "client/event_hold.hpp"
#include "support/text.hpp"

namespace cuev::detail {

using support::concat;

proto::Stamp::Reading EventHold::stamp_of(std::uint64_t ticket) {
  const auto cannot = [&] { return concat("cannot time ticket ", ticket, " of ", describe(), ": "); };
  if (!stamps_) throw TimingDisabled(cannot() + "timing is off; create the event with timing");
  if (ticket == 0 || ticket > issued())
    throw NotRecorded(cannot() + "there is no such record; record it first");
  if (!query(ticket)) throw NotComplete(cannot() + "it has not completed; synchronize first");
  if (const auto reading = stamps_->of(ticket).read(ticket)) return *reading;
  throw TicketTooOld(
      concat(cannot(), "only the newest ", proto::Stamp::kCount, " records keep their times; ask sooner"));
}

Elapsed EventHold::elapsed_time(std::uint64_t start, EventHold& other, std::uint64_t end) {
  const proto::Stamp::Reading from = stamp_of(start);
  const proto::Stamp::Reading to = other.stamp_of(end);
  if (from.clock != to.clock) {
    throw InvalidArgument(concat("cannot time from ticket ", start, " of ", describe(), " to ticket ", end,
                                 " of ", other.describe(),
                                 ": their clocks differ; record both on one GPU, or both from the host"));
  }
  return std::chrono::nanoseconds(static_cast<std::int64_t>(to.nanoseconds - from.nanoseconds));
}

}  // namespace cuev::detail
