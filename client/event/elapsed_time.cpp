#include "client/event/elapsed_time.hpp"

#include "client/event/host_wait.hpp"
#include "support/format.hpp"

namespace cuev::detail {
namespace {

proto::Timestamp::Reading time_of(OpenEvent& event, std::uint64_t ticket) {
  const auto cannot = [&] {
    return support::format("cannot time ticket {} of {}: ", ticket, event.describe());
  };
  if (event.timestamps() == nullptr)
    throw TimingDisabled(cannot() + "timing is off; create the event with timing");
  if (ticket == 0 || ticket > event.issued())
    throw NotRecorded(cannot() + "there is no such record; record it first");
  if (!query_ticket(event, ticket)) throw NotComplete(cannot() + "it has not completed; synchronize first");
  if (const auto reading = event.timestamps()->of(ticket).read(ticket)) return *reading;
  throw TicketTooOld(support::format("{}only the newest {} records keep their times; ask sooner", cannot(),
                                     proto::Timestamp::kCount));
}

}  // namespace

Elapsed elapsed_between(OpenEvent& first, std::uint64_t start, OpenEvent& second, std::uint64_t end) {
  const proto::Timestamp::Reading from = time_of(first, start);
  const proto::Timestamp::Reading to = time_of(second, end);
  if (from.clock != to.clock) {
    throw InvalidArgument(support::format(
        "cannot time from ticket {} of {} to ticket {} of {}: their clocks differ; record both "
        "on one GPU, or "
        "both from the host",
        start, first.describe(), end, second.describe()));
  }
  return std::chrono::nanoseconds(static_cast<std::int64_t>(to.nanoseconds - from.nanoseconds));
}

}  // namespace cuev::detail
