#include "client/queue/queue_wording.hpp"

#include "client/event/core/event_core.hpp"
#include "client/event/core/event_errors.hpp"
#include "support/format.hpp"

namespace cuev::detail {

std::string QueueWording::explain_wait(const EventCore& event, WaitTarget /*target*/) const {
  if (event.object() == events_.room) return support::format("room in {}, which is full", queue_);
  if (event.object() == events_.items) return "an item of " + queue_;
  return support::format("a copy into or out of {}, which its stream has not reached", queue_);
}

EventEnded QueueWording::peer_lost(const EventCore& event, std::uint64_t /*ticket*/,
                                   proto::Health health) const {
  std::string message;
  if (health == proto::Health::broken) {
    const bool is_copy = event.object() != events_.room && event.object() != events_.items;
    message = support::format("{} {}: {}", queue_, is_copy ? "has lost an item's GPU data" : "cannot go on",
                              explain_break(event, "process"));
  } else {
    const bool is_full = event.object() == events_.room;
    const char* role = is_full ? "consumer" : "producer";
    const std::string why = event.state().culprit().program.empty()
                                ? "a process that was given it never opened it"
                                : last_recorder(event) + " " + how_it_died(event);
    message = support::format("{} is {}, and has no {} left: {}; a new {} can carry on", queue_,
                              is_full ? "full" : "empty", role, why, role);
  }
  return {message, event.event_id(), event.state().culprit()};
}

}  // namespace cuev::detail
