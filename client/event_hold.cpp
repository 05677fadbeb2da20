#include "client/event_hold.hpp"

#include <fmt/format.h>
#include "support/for_good.hpp"

namespace cuev::detail {

using proto::Health;

namespace {

proto::HolderEntry nobodys_seat;

struct Subscriber {
  std::shared_ptr<EventHold> hold;
  std::shared_ptr<BrokenCallback> callback;
  std::uint32_t depth = fork_depth;
};

// A forked child must leave its parent's hold alone.
void end_subscription(Subscriber* subscriber) {
  subscriber->callback.reset();
  if (subscriber->depth != fork_depth) return support::keep_for_good(subscriber);
  if (subscriber->hold) subscriber->hold->close();
  delete subscriber;
}

}  // namespace

std::shared_ptr<EventHold> EventHold::make(const Grant& grant) {
  std::shared_ptr<EventHold> hold;
  try {
    hold = std::make_shared<EventHold>(grant);
  } catch (const Error&) {
    grant.session->cancel(grant.response.reply.id);
    throw;
  }
  grant.session->watcher().add(hold, hold->holder() != kNoHolderEntry);
  hold->trace(TraceAction::create);
  return hold;
}

std::shared_ptr<EventHold> EventHold::open(const Grant& beside, std::uint64_t id, Timeout timeout) {
  const proto::Request request{.op = proto::Op::open, .table = beside.session->table_id(), .object = id};
  return make({beside.endpoint, beside.session,
               beside.session->call(request, beside.endpoint->within(timeout).timeout)});
}

std::shared_ptr<EventHold> EventHold::open_to_wait(const Grant& beside, std::uint64_t id,
                                                   const std::string& name, Timeout timeout) {
  try {
    return open(beside, id, timeout);
  } catch (const DaemonLost&) {
    // A killed daemon's socket closes a moment before its lock goes.
    for (Pacer pacer(beside.endpoint->timeout, WaitPolicy::sleep); !beside.session->daemon_has_ended();
         pacer.nap()) {
      if (!pacer.advance()) throw;
    }
    return make_seatless({beside.endpoint, beside.session, {{.object = id, .name = name}, {}}});
  }
}

std::shared_ptr<EventHold> EventHold::make_seatless(Grant grant) {
  const proto::Table& table = grant.session->table();
  proto::Reply& reply = grant.response.reply;
  while (reply.slot < table.layout().events && table.status(reply.slot).generation != reply.object)
    ++reply.slot;
  if (reply.slot == table.layout().events) throw NotFound("the event has gone");
  reply.kind = proto::Kind::counter;
  reply.base = table.issue(reply.slot).base;
  reply.holder = kNoHolderEntry;
  return make(grant);
}

EventHold::EventHold(const Grant& grant)
    : Hold(grant),
      state_(session().table(), ref()),
      holder_(holder() == kNoHolderEntry ? nobodys_seat : session().table().holder(holder())),
      stream_waits_(session().table(), state_, holder()),
      handle_(is_ipc() ? session().table().handle(granted().slot) : IpcHandle{}),
      stamps_(has_timing() ? std::make_unique<StampBook>(grant.response.fd.get()) : nullptr),
      audience_(table_id(), object(), name()) {}

IpcHandle EventHold::ipc_handle() {
  const Call call(*this);
  if (!is_ipc()) {
    throw InvalidArgument(
        fmt::format("{} is a counter, which has no CUDA handle; use create_event", describe()));
  }
  if (session().lost()) throw_daemon_lost();
  if (!state_.give_out_handle()) {
    throw InvalidArgument(
        fmt::format("{} has no CUDA handle, because the process that exported it has ended or its GPU is in "
                    "exclusive-process mode; use record and block, which still work",
                    describe()));
  }
  return handle_;
}

std::shared_ptr<void> EventHold::subscribe(BrokenCallback callback) const {
  require_open();
  if (!callback) throw InvalidArgument(fmt::format("on_broken of {} needs a callback", describe()));
  const std::shared_ptr<Subscriber> subscriber(new Subscriber, end_subscription);
  subscriber->callback = std::make_shared<BrokenCallback>(std::move(callback));
  const auto hold = subscriber->hold = open_to_wait(connection(), object(), name(), Timeout{});
  // It must not keep the name, or pass for a recorder to come.
  hold->holder_.has_waited = 1;
  if (hold->holder() != kNoHolderEntry) session().send_close(hold->id(), true);
  session().watcher().subscribe(hold, subscriber->callback);
  return subscriber;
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

void EventHold::abandon(std::string_view cause) noexcept {
  {
    const Call call(*this, std::nothrow);
    if (!closed()) mark_failed(cause);
  }
  close();
}

// A waiter's failure is nothing to the others.
void EventHold::mark_failed(std::string_view cause) const {
  if (holder() == kNoHolderEntry || !session().table().layout().has_gates || holder_.failed != 0) return;
  if (holder_.recorder != 0 || (holder_.has_waited == 0 && state_.issued() == 0))
    state_.note_failure(proto::holder_of(session().table(), holder()).pid, cause);
  holder_.failed = 1;
}

void EventHold::break_for(proto::BreakReason reason) {
  proto::ProcessInfo who = proto::holder_of(session().table(), holder());
  who.reason = reason;
  break_for(who);
}

// Whoever broke it first may have stopped before closing the gates.
void EventHold::break_for(const proto::ProcessInfo& who) {
  if (state_.broken()) return state_.release_streams();
  state_.break_for_good(who);
  session().send_broken(id());
}

void EventHold::wake_callers() const {
  if (calls_ > 0) state_.wake();
}

bool EventHold::has_pending_record() const {
  const proto::Progress progress = state_.observe();
  return progress.health != Health::broken && holder_.last_ticket > progress.completed;
}

bool EventHold::may_have_record_after(std::uint64_t order) const {
  return deferred_ > 0 || (holder_.last_ticket > state_.observe().completed && last_record_order_ >= order);
}

// Nothing in the table says when streams have passed a broken event, so the deferred deleter waits for them
// all. An `ipc` event's may be stuck for good.
bool EventHold::has_left_the_streams() {
  if (is_ipc()) return true;
  if (!drained_) {
    drained_ = std::make_shared<std::atomic<Drained>>(Drained::not_yet);
    after_streams([result = drained_](Drained drained) { *result = drained; });
  }
  if (*drained_ == Drained::wholly) disclaim_late_writes();
  return *drained_ != Drained::not_yet;
}

// A queued wait counts too: if the daemon goes, only holders are left to release its stream.
bool EventHold::retired() {
  if (calls_ > 0) return false;
  const proto::Progress progress = state_.observe();
  if (stream_waits_.holds_work_back(progress.completed)) return false;
  if (std::max(holder_.last_ticket.load(), highest_queued_wait_.load()) > progress.completed &&
      (progress.health != Health::broken || !has_left_the_streams())) {
    return false;
  }
  const ContextView* view = waits_queued_in_;
  return view == nullptr || !view->has_queued_wait(id());
}

}  // namespace cuev::detail
