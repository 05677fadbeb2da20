#include "client/event_hold.hpp"

#include "support/text.hpp"

namespace cuev::detail {

using proto::Health;
using support::concat;

std::shared_ptr<EventHold> EventHold::make(const Grant& grant) {
  auto hold = std::make_shared<EventHold>(grant);
  grant.session->watcher().add(hold);
  hold->trace(TraceAction::create);
  return hold;
}

EventHold::EventHold(const Grant& grant)
    : Hold(grant),
      state_(session().table(), {granted().slot, granted().object, granted().base}),
      seat_(session().table().seat(granted().seat)),
      handle_(is_ipc() ? session().table().handle(granted().slot) : IpcHandle{}) {}

IpcHandle EventHold::ipc_handle() const {
  require_open();
  if (!is_ipc()) {
    throw InvalidArgument(concat(describe(), " is a counter, which has no CUDA handle; use create_event"));
  }
  if (session().lost()) throw_daemon_lost();
  return handle_;
}

std::shared_ptr<BrokenCallback> EventHold::subscribe(BrokenCallback callback) {
  const Call call(*this);
  if (!callback) throw InvalidArgument(concat("on_broken of ", describe(), " needs a callback"));
  auto shared = std::make_shared<BrokenCallback>(std::move(callback));
  session().watcher().subscribe(shared_from_this(), shared);
  return shared;
}

void EventHold::close() noexcept {
  if (!mark_closed()) return;
  trace(TraceAction::destroy);
  mark_leaving();
  wake_callers();
  try {
    session().watcher().close(shared_from_this());
  } catch (const std::exception&) {
    return;  // out of memory: the daemon takes the hold back when this process ends
  }
}

void EventHold::wake_callers() const {
  if (calls_ > 0) state_.wake();
}

// On a broken event nobody can tell, so there the daemon keeps the slot out of use instead.
bool EventHold::has_pending_record() const {
  const proto::Progress progress = state_.observe();
  return progress.health != Health::broken && seat_.last_ticket > progress.completed;
}

bool EventHold::retired() const {
  if (calls_ > 0 || has_pending_record()) return false;
  const ContextView* view = waits_queued_in_;
  return view == nullptr || !view->has_queued_wait(id());
}

std::optional<PeerLost> EventHold::broken_error() const {
  const proto::Progress progress = state_.observe();
  if (progress.health != Health::broken) return std::nullopt;
  return peer_lost(progress.completed + 1, progress.health);
}

std::string EventHold::last_recorder() const {
  const proto::Culprit who = state_.culprit();
  return concat("pid ", who.pid, " (", support::printable(who.program), ")");
}

PeerLost EventHold::peer_lost(std::uint64_t ticket, Health health) const {
  const std::string who = last_recorder();
  if (health == Health::lost) {
    return PeerLost{concat("ticket ", ticket, " of ", describe(), " will not come: its last recorder, ", who,
                           ", died; a new recorder can carry on")};
  }
  return PeerLost{concat("ticket ", ticket, " of ", describe(), " can never complete: its recorder, ", who,
                         ", died with a record unfinished; the event is broken, so create a new one")};
}

void EventHold::throw_ended(std::uint64_t ticket, Health health) const {
  if (health != Health::closed) throw peer_lost(ticket, health);
  throw Closed(concat("ticket ", ticket, " of ", describe(), " will not come: its last recorder, ",
                      last_recorder(), ", closed it; use keep if recorders come and go"));
}

void EventHold::throw_daemon_lost() const {
  throw DaemonLost(concat(describe(), " has lost its daemon at ", support::quote(session().socket()),
                          "; close it and create it again"));
}

void EventHold::throw_timeout(std::uint64_t ticket, const Pacer& pacer) const {
  const std::uint64_t newest = issued();
  throw TimeoutError(
      concat("timed out after ", support::seconds(pacer.timeout()), " s waiting for ticket ", ticket, " of ",
             describe(), " (issued ", newest, ", completed ", completed(),
             "): ", newest < ticket ? "nobody has recorded it" : "its stream has not reached it",
             "; check the recorder, or allow longer"));
}

}  // namespace cuev::detail
