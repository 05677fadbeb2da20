#include "client/event/on_broken.hpp"

#include <cuev/binding.hpp>

#include "client/base/callback.hpp"
#include "client/event/core/event_ended.hpp"
#include "client/event/monitor/broken_wait_monitor.hpp"
#include "client/event/monitor/event_monitor.hpp"
#include "client/event/open_event.hpp"
#include "client/process/fork.hpp"
#include "support/format.hpp"
#include "support/never_destroyed.hpp"

namespace cuev::detail {
namespace {

struct BreakSubscription {
  std::shared_ptr<OpenEvent> event;
  std::shared_ptr<EventMonitor::BreakCallback> callback;
  ForkGeneration generation;
};

void end_break_subscription(BreakSubscription* subscription) {
  subscription->callback.reset();
  if (subscription->generation.is_inherited()) return support::leak_on_purpose(subscription);
  if (subscription->event) subscription->event->close();
  delete subscription;
}

void run_break_callback(const std::function<void(const PeerLost&)>& callback, const EventEnded& error) {
  const auto call = [&] { call_contained("an on_broken", callback, error); };
  if (callback.target<binding::Forwarder>() != nullptr) return call();
  BrokenWaitMonitor::get().tell_by(call, error);
}

}  // namespace

std::shared_ptr<void> subscribe_to_break(const EventCore& event,
                                         std::function<void(const PeerLost&)> callback) {
  event.require_open();
  if (!callback) throw InvalidArgument(support::format("on_broken of {} needs a callback", event.describe()));
  const std::shared_ptr<BreakSubscription> subscription(new BreakSubscription, end_break_subscription);
  subscription->callback =
      std::make_shared<EventMonitor::BreakCallback>(std::bind_front(run_break_callback, std::move(callback)));
  const auto own = subscription->event =
      OpenEvent::open_to_wait(event.connection(), event.object(), event.name(), Timeout{}, event.wording());
  // It must not keep the name, or pass for a recorder to come.
  own->holder().has_waited = 1;
  if (own->holder_index() != EventCore::kNoHolder) own->session().send_close(own->id(), true);
  own->monitor().subscribe(own, subscription->callback);
  return subscription;
}

}  // namespace cuev::detail
