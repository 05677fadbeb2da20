#include "client/event_hold.hpp"

#include "support/text.hpp"

namespace cuev::detail {

using proto::Health;
using support::concat;

namespace {

proto::Seat nobodys_seat;

}  // namespace

std::shared_ptr<EventHold> EventHold::make(const Grant& grant) {
  std::shared_ptr<EventHold> hold;
  try {
    hold = std::make_shared<EventHold>(grant);
  } catch (const Error&) {
    grant.session->cancel(grant.response.reply.id);
    throw;
  }
  grant.session->watcher().add(hold, hold->seat() != kNoSeat);
  hold->trace(TraceAction::create);
  return hold;
}

std::shared_ptr<EventHold> EventHold::make_seatless(Grant grant) {
  const proto::Table& table = grant.session->table();
  proto::Reply& reply = grant.response.reply;
  while (reply.slot < table.layout().events && table.status(reply.slot).generation != reply.object)
    ++reply.slot;
  if (reply.slot == table.layout().events) throw NotFound("the event has gone");
  reply.kind = proto::Kind::counter;
  reply.base = table.issue(reply.slot).base;
  reply.seat = kNoSeat;
  return make(grant);
}

EventHold::EventHold(const Grant& grant)
    : Hold(grant),
      state_(session().table(), ref()),
      seat_(seat() == kNoSeat ? nobodys_seat : session().table().seat(seat())),
      handle_(is_ipc() ? session().table().handle(granted().slot) : IpcHandle{}),
      stamps_(has_timing() ? std::make_unique<StampBook>(grant.response.fd.get()) : nullptr),
      audience_(table_id(), object(), name()) {}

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

void EventHold::break_for(proto::Mishap mishap) {
  if (state_.broken()) return;
  proto::Culprit who = proto::holder_of(session().table(), seat());
  who.mishap = mishap;
  state_.break_for_good(who);
  session().send_broken(id());
}

void EventHold::wake_callers() const {
  if (calls_ > 0) state_.wake();
}

bool EventHold::has_pending_record() const {
  const proto::Progress progress = state_.observe();
  return progress.health != Health::broken && seat_.last_ticket > progress.completed;
}

// Nothing in the table says when streams have passed a broken event, so the janitor waits for them all. An
// `ipc` event's may be stuck for good.
bool EventHold::has_left_the_streams() {
  if (is_ipc()) return true;
  if (!drained_) drained_ = session().drain_streams();
  if (*drained_ == Drained::wholly) disclaim_late_writes();
  return *drained_ != Drained::not_yet;
}

// A queued wait counts too: if the daemon goes, only holders are left to release its stream.
bool EventHold::retired() {
  if (calls_ > 0) return false;
  const proto::Progress progress = state_.observe();
  if (std::max(seat_.last_ticket.load(), highest_queued_wait_.load()) > progress.completed &&
      (progress.health != Health::broken || !has_left_the_streams())) {
    return false;
  }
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
  // The kernel gives the daemon no pid for a process outside the daemon's own namespace.
  return concat(who.pid != 0 ? concat("pid ", who.pid) : "a process in another PID namespace", " (",
                support::printable(who.program), ")");
}

PeerLost EventHold::peer_lost(std::uint64_t ticket, Health health) const {
  const std::string who = last_recorder();
  if (health == Health::lost) {
    return PeerLost{concat("ticket ", ticket, " of ", describe(), " will not come: its last recorder, ", who,
                           ", died; a new recorder can carry on")};
  }
  return PeerLost{concat("ticket ", ticket, " of ", describe(), " can never complete: ", blame("recorder"),
                         "; the event is broken, so create a new one")};
}

std::string EventHold::blame(const char* role) const {
  const std::string who = concat("its ", role, ", ", last_recorder(), ", ");
  switch (state_.culprit().mishap) {
    case proto::Mishap::request:
      return last_recorder() + " broke it on request";
    case proto::Mishap::lost_context:
      return who + "lost its CUDA context to a fault or a reset";
    case proto::Mishap::stuck_stream:
      return who + "has a stream stuck behind a dead process's ipc event, and must be restarted";
    default:
      return who + "died with a record unfinished";
  }
}

void EventHold::throw_ended(std::uint64_t ticket, Health health) const {
  if (health == Health::orphaned) {
    throw DaemonLost(
        concat("ticket ", ticket, " of ", describe(), " will not come: its name went with the daemon at ",
               support::quote(session().socket()),
               ", and it has no recorder; create it again, with recorder set if this process is to record"));
  }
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
