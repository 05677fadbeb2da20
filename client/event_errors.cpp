// How an event says that a ticket will not come.
#include <fmt/format.h>
#include "client/event_hold.hpp"
#include "support/text.hpp"

namespace cuev::detail {

using proto::Health;

// The kernel gives the daemon no pid for a process outside the daemon's own namespace.
std::string describe(const proto::ProcessInfo& who) {
  return fmt::format("{} ({})",
                     who.pid != 0 ? fmt::format("pid {}", who.pid) : "a process in another PID namespace",
                     support::printable(who.program));
}

// The daemon names a channel's events "<channel>#ready" and "<channel>#done<consumer entry>".
std::string EventHold::describe_channel() const {
  return "channel " + support::quote(name().substr(0, name().rfind('#')));
}

std::string EventHold::how_it_died() const {
  const std::string failure = state_.failure();
  return failure.empty() ? "died" : "failed with " + support::printable(failure);
}

std::string EventHold::blame(const char* role) const {
  const proto::ProcessInfo culprit = state_.culprit();
  const std::string who = detail::describe(culprit);
  const std::string subject = culprit.is_upstream
                                  ? fmt::format("its {} was waiting for {}, which ", role, who)
                                  : fmt::format("its {}, {}, ", role, who);
  switch (culprit.reason) {
    case proto::BreakReason::request:
      return culprit.is_upstream
                 ? fmt::format("its {} was waiting for an event that {} broke on request", role, who)
                 : who + " broke it on request";
    case proto::BreakReason::took_the_handle:
      return fmt::format(
          "{} raw CUDA handle was in use, and ended with its exporter, {}",
          culprit.is_upstream ? fmt::format("its {} was waiting for an event whose", role) : "its", who);
    case proto::BreakReason::lost_context:
      return subject + "lost its CUDA context to a fault or a reset";
    default:
      return subject + how_it_died() + " with a record unfinished";
  }
}

EventEnded EventHold::peer_lost(std::uint64_t ticket, Health health) const {
  std::string why;
  if (health != Health::lost) {
    why = fmt::format("can never complete: {}; the event is broken, so create a new one", blame("recorder"));
  } else if (state_.issued() == 0) {
    why = fmt::format(
        "will not come: {} {} before the first record, and nobody else is left to make it; a new recorder "
        "can carry on",
        last_recorder(), how_it_died());
  } else {
    why = fmt::format("will not come: its last recorder, {}, {}; a new recorder can carry on",
                      last_recorder(), how_it_died());
  }
  return {fmt::format("ticket {} of {} {}", ticket, describe(), why), event_id(), state_.culprit()};
}

EventEnded EventHold::producer_lost(std::uint64_t ticket, Health health) const {
  const std::string why =
      health == Health::broken
          ? blame("producer")
          : fmt::format("its producer, {}, {}", last_recorder(),
                        health == Health::closed ? "left without closing it" : how_it_died());
  return {fmt::format("message {} of {} will not come: {}; a new producer needs a new channel", ticket,
                      describe_channel(), why),
          event_id(), state_.culprit()};
}

std::optional<EventEnded> EventHold::broken_error() const {
  const proto::Progress progress = state_.observe();
  if (progress.health != Health::broken) return std::nullopt;
  return broken_wait_error(progress.completed + 1);
}

EventEnded EventHold::broken_wait_error(std::uint64_t ticket) const {
  return is_in_channel() ? producer_lost(ticket, Health::broken) : peer_lost(ticket, Health::broken);
}

void EventHold::throw_ended(std::uint64_t ticket, Health health) const {
  if (health == Health::orphaned) {
    throw DaemonLost(
        fmt::format("ticket {} of {} will not come: its name went with the daemon at {}, and it has no "
                    "recorder; create it again, with recorder set if this process is to record",
                    ticket, describe(), support::quote(session().socket())));
  }
  if (health != Health::closed) throw peer_lost(ticket, health);
  const std::string why =
      state_.issued() == 0
          ? last_recorder() + " closed it before the first record, and nobody else is left to make it"
          : fmt::format("its last recorder, {}, closed it", last_recorder());
  throw Closed(fmt::format("ticket {} of {} will not come: {}; use keep if recorders come and go", ticket,
                           describe(), why));
}

void EventHold::throw_daemon_lost() const {
  throw DaemonLost(fmt::format("{} has lost its daemon at {}; close it and create it again", describe(),
                               support::quote(session().socket())));
}

void EventHold::throw_timeout(std::uint64_t ticket, const Pacer& pacer) const {
  const std::uint64_t newest = issued();
  throw TimeoutError(
      fmt::format("timed out after {:g} s waiting for ticket {} of {} (issued {}, completed {}): {}; check "
                  "the recorder, or allow longer",
                  support::seconds(pacer.timeout()), ticket, describe(), newest, completed(),
                  newest < ticket ? "nobody has recorded it" : "its stream has not reached it"));
}

}  // namespace cuev::detail
