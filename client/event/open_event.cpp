#include "client/event/open_event.hpp"

#include <algorithm>

#include "client/wait/backoff.hpp"

namespace cuev::detail {
namespace {

// The answer that the daemon would have given, but with no holder entry.
proto::Opened find_counter_in_table(const proto::Table& table, std::uint64_t id, const std::string& name) {
  std::uint32_t slot = 0;
  while (slot < table.layout().events && table.status(slot).generation != id) ++slot;
  if (slot == table.layout().events) throw NotFound("the event has gone");
  return {{id, name, proto::Kind::counter},
          proto::EventDetails{slot, EventCore::kNoHolder, table.issue(slot).base}};
}

}  // namespace

std::shared_ptr<OpenEvent> OpenEvent::make(const OpenResult& opened, Wording wording) {
  std::shared_ptr<OpenEvent> event;
  try {
    event = std::make_shared<OpenEvent>(opened, std::move(wording));
  } catch (const Error&) {
    opened.connection.session->cancel(opened.response.id);
    throw;
  }
  event->monitor_.add(event);
  event->trace(TraceAction::create);
  return event;
}

std::shared_ptr<OpenEvent> OpenEvent::open(const Connection& connection, std::uint64_t id, Timeout timeout,
                                           Wording wording) {
  const proto::OpenById request{.table = connection.session->table_id(), .object = id};
  return make({connection, connection.session->call(request, connection.endpoint->within(timeout).timeout)},
              std::move(wording));
}

std::shared_ptr<OpenEvent> OpenEvent::open_to_wait(const Connection& connection, std::uint64_t id,
                                                   const std::string& name, Timeout timeout,
                                                   Wording wording) {
  try {
    return open(connection, id, timeout, wording);
  } catch (const DaemonLost&) {
    // A killed daemon's socket closes a moment before its lock goes.
    for (Backoff backoff(connection.endpoint->timeout, WaitPolicy::sleep);
         !connection.session->daemon_has_ended(); backoff.nap()) {
      if (!backoff.advance()) throw;
    }
    return make({connection, {find_counter_in_table(connection.session->table(), id, name)}},
                std::move(wording));
  }
}

OpenEvent::OpenEvent(const OpenResult& opened, Wording wording)
    : EventCore(opened, std::move(wording)),
      monitor_(session().service<EventMonitor>()),
      context_losses_(session().service<ContextLossMonitor>()),
      ipc_(is_ipc() ? std::make_unique<IpcImport>(*this) : nullptr),
      timestamps_(opened.details<proto::EventDetails>().timing
                      ? std::make_unique<Timestamps>(opened.response.fd.get())
                      : nullptr),
      stream_waiter_(*this, ipc_.get(), context_losses_),
      recorder_(*this, stream_waiter_, ipc_.get(), timestamps_.get(), context_losses_) {}

void OpenEvent::close() noexcept {
  if (!mark_closed()) return;
  trace(TraceAction::destroy);
  holder().leaving = 1;
  wake_callers();
  try {
    monitor_.close(shared_from_this());
  } catch (const std::exception&) {
    return;  // out of memory: the daemon takes the opening back when this process ends
  }
}

void OpenEvent::abandon(std::string_view cause) noexcept {
  {
    const CallGuard call(*this, std::nothrow);
    if (!closed()) mark_failed(cause);
  }
  close();
}

bool OpenEvent::release_if_retired() {
  if (!is_retired()) return false;
  queued_waits().retire();
  context_losses_.forget(*this);
  if (ipc_) ipc_->release();
  if (timestamps_) timestamps_->release_writers();
  return true;
}

// A queued wait counts too: if the daemon goes, only holders are left to release its stream.
bool OpenEvent::is_retired() {
  if (has_callers()) return false;
  const proto::Progress progress = state().observe();
  if (queued_waits().holds_work_back(progress.completed)) return false;
  if (std::max(holder().last_ticket.load(), queued_waits().highest_word_wait()) > progress.completed &&
      (progress.health != proto::Health::broken || !has_left_the_streams())) {
    return false;
  }
  return !queued_waits().has_ipc_wait();
}

// Nothing in the table says when streams have passed a broken event, so this waits for them all. An `ipc`
// event's may be stuck for good.
bool OpenEvent::has_left_the_streams() {
  if (is_ipc()) return true;
  if (!drained_) {
    drained_ = std::make_shared<std::atomic<Drained>>(Drained::not_yet);
    contexts().after_streams([result = drained_](Drained drained) { *result = drained; });
  }
  if (*drained_ == Drained::wholly) disclaim_late_writes();
  return *drained_ != Drained::not_yet;
}

}  // namespace cuev::detail
