#include "client/event/core/event_errors.hpp"

#include "support/format.hpp"
#include "support/text.hpp"

namespace cuev::detail {
namespace {

using proto::Health;

EventEnded recorder_lost(const EventCore& event, std::uint64_t ticket, Health health) {
  std::string why;
  if (health != Health::lost) {
    why = support::format("can never complete: {}; the event is broken, so create a new one",
                          explain_break(event, "recorder"));
  } else if (event.state().issued() == 0) {
    why = support::format(
        "will not come: {} {} before the first record, and nobody else is left to make it; a new recorder "
        "can carry on",
        last_recorder(event), how_it_died(event));
  } else {
    why = support::format("will not come: its last recorder, {}, {}; a new recorder can carry on",
                          last_recorder(event), how_it_died(event));
  }
  return {support::format("ticket {} of {} {}", ticket, event.describe(), why), event.event_id(),
          event.state().culprit()};
}

}  // namespace

// The kernel gives the daemon no pid for a process outside the daemon's own namespace.
std::string describe(const proto::ProcessInfo& who) {
  return support::format(
      "{} ({})", who.pid != 0 ? support::format("pid {}", who.pid) : "a process in another PID namespace",
      support::printable(who.program));
}

std::string last_recorder(const EventCore& event) { return describe(event.state().culprit()); }

std::string how_it_died(const EventCore& event) {
  const std::string failure = event.state().failure();
  return failure.empty() ? "died" : "failed with " + support::printable(failure);
}

std::string explain_break(const EventCore& event, const char* role) {
  const proto::ProcessInfo culprit = event.state().culprit();
  const std::string who = describe(culprit);
  const std::string subject = culprit.is_upstream
                                  ? support::format("its {} was waiting for {}, which", role, who)
                                  : support::format("its {}, {},", role, who);
  switch (culprit.reason) {
    case proto::BreakReason::request:
      return culprit.is_upstream
                 ? support::format("its {} was waiting for an event that {} broke on request", role, who)
                 : who + " broke it on request";
    case proto::BreakReason::took_the_handle:
      return support::format(
          "{} raw CUDA handle was in use, and ended with its exporter, {}",
          culprit.is_upstream ? support::format("its {} was waiting for an event whose", role) : "its", who);
    case proto::BreakReason::lost_context:
      return subject + " lost its CUDA context to a fault or a reset";
    default:
      return support::format("{} {} with a record unfinished", subject, how_it_died(event));
  }
}

bool has_described_waits(const EventCore& event) {
  return event.wording() && !event.wording()->described_wait().empty();
}

std::string explain_wait(const EventCore& event, WaitTarget target) {
  const auto& wording = event.wording();
  if (const std::string described = wording ? wording->described_wait() : ""; !described.empty())
    return support::printable(described);
  if (target.subject == proto::Subject::turn)
    return support::format("its turn to record {}, while another thread or process is inside record",
                           event.describe());
  if (wording) return wording->explain_wait(event, target);
  return support::format(
      "ticket {} of {}, which {}", target.ticket, event.describe(),
      event.state().issued() >= target.ticket ? "its stream has not reached" : "nobody has recorded");
}

EventEnded broken_error(const EventCore& event, std::uint64_t ticket) {
  return event.wording() ? event.wording()->peer_lost(event, ticket, Health::broken)
                         : recorder_lost(event, ticket, Health::broken);
}

void throw_ended(const EventCore& event, std::uint64_t ticket, Health health) {
  if (health == Health::orphaned) {
    throw DaemonLost(support::format(
        "ticket {} of {} will not come: its name went with the daemon at {}, and it has no recorder; create "
        "it again, with recorder set if this process is to record",
        ticket, event.describe(), support::quote(event.session().socket())));
  }
  if (health != Health::closed) throw recorder_lost(event, ticket, health);
  const std::string why =
      event.state().issued() == 0
          ? last_recorder(event) + " closed it before the first record, and nobody else is left to make it"
          : support::format("its last recorder, {}, closed it", last_recorder(event));
  throw Closed(support::format("ticket {} of {} will not come: {}; use keep if recorders come and go", ticket,
                               event.describe(), why));
}

void throw_daemon_lost(const EventCore& event) {
  throw DaemonLost(support::format("{} has lost its daemon at {}; close it and create it again",
                                   event.describe(), support::quote(event.session().socket())));
}

void throw_timeout(const EventCore& event, std::uint64_t ticket, std::chrono::nanoseconds timeout) {
  const std::uint64_t newest = event.issued();
  throw TimeoutError(support::format(
      "timed out after {:g} s waiting for ticket {} of {} (issued {}, completed {}): {}; check the recorder, "
      "or allow longer",
      support::seconds(timeout), ticket, event.describe(), newest, event.completed(),
      newest < ticket ? "nobody has recorded it" : "its stream has not reached it"));
}

}  // namespace cuev::detail
