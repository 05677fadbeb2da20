#include "client/channel/channel_wording.hpp"

#include "client/event/core/event_errors.hpp"
#include "support/format.hpp"
#include "support/text.hpp"

namespace cuev::detail {

std::string ChannelWording::describe() const { return "channel " + support::quote(name_); }

bool ChannelWording::set_description(const std::string& role, const std::string& awaited) {
  const std::lock_guard lock(mutex_);
  const bool is_new = role != role_ || awaited != awaited_;
  role_ = role;
  awaited_ = awaited;
  return is_new;
}

std::string ChannelWording::described_wait() const {
  const std::lock_guard lock(mutex_);
  return awaited_;
}

std::string ChannelWording::explain_wait(const EventCore& event, WaitTarget target) const {
  if (target.subject == proto::Subject::consumers)
    return support::format("{} to have {} consumer(s)", describe(), target.ticket);
  if (target.subject == proto::Subject::own_slot)
    return support::format("a slot of {}, which the producer itself holds", describe());
  if (event.object() != ready_id_) return support::format("a slot of {}, which a consumer holds", describe());
  return support::format(
      "message {} of {}, which {}", target.ticket, describe(),
      event.state().issued() >= target.ticket ? "its stream has not reached" : "is not published");
}

EventEnded ChannelWording::peer_lost(const EventCore& ready, std::uint64_t ticket,
                                     proto::Health health) const {
  const std::string why =
      health == proto::Health::broken
          ? explain_break(ready, "producer")
          : support::format("its producer, {}, {}", last_recorder(ready),
                            health == proto::Health::closed ? "left without closing it" : how_it_died(ready));
  return {support::format("message {} of {} will not come: {}; a new producer needs a new channel", ticket,
                          describe(), why),
          ready.event_id(), ready.state().culprit()};
}

}  // namespace cuev::detail
