#include "client/event/stream_waiter.hpp"

#include "client/connection/open_object.hpp"
#include "client/event/core/event_errors.hpp"
#include "client/event/core/queued_waits.hpp"
#include "client/event/host_wait.hpp"
#include "client/event/monitor/broken_wait_monitor.hpp"
#include "client/event/stream_scope.hpp"
#include "client/trace/trace_scope.hpp"
#include "support/format.hpp"
#include "support/text.hpp"

namespace cuev::detail {

void StreamWaiter::block(CUstream stream, std::uint64_t ticket, Backoff backoff) {
  const CallGuard call(event_);
  TraceScope trace(event_.sinks(), TraceScope::Kind::wait, "block", ticket);
  if (queue_once_issued(stream, ticket, backoff)) report_blocked_on(ticket);
  trace.succeed();
}

// Returns false if there was nothing left to wait for.
bool StreamWaiter::queue_once_issued(CUstream stream, std::uint64_t ticket, Backoff& backoff) {
  require_daemon_if_ipc(event_);
  const StreamScope scope(event_, stream);
  // Opening the handle for a stream of any other context would create one that the process has no use for.
  // The completed word gives the same order.
  CUevent imported = ipc_ != nullptr && scope.is_home_of(event_) ? ipc_->event_in(scope.mapping()) : nullptr;
  have_waits_monitored();  // now, so that no later call allocates

  const std::uint64_t completed = wait_for_ticket(event_, ticket, Stage::issued, backoff);
  if (completed >= ticket) return false;
  require_daemon_if_ipc(event_);
  if (imported != nullptr && !event_.state().has_handle()) imported = nullptr;
  try {
    return queue_gated_wait(stream, scope.mapping(), imported, ticket, completed);
  } catch (const Error&) {
    rethrow_with("cannot block on " + event_.describe());
  }
}

bool StreamWaiter::queue_gated_wait(CUstream stream, ContextMapping& mapping, CUevent imported,
                                    std::uint64_t ticket, std::uint64_t completed) {
  if (!event_.session().table().layout().has_gates) {
    throw InvalidArgument(support::format(
        "the daemon at {} is too old to hold work back when a recorder dies; upgrade it, and restart it",
        support::quote(event_.session().socket())));
  }
  have_waits_monitored();
  const proto::EventState& state = event_.state();
  QueuedWaits& queued = event_.queued_waits();
  const GateWait gate{event_.holder_index(), queued.add(ticket, completed, &mapping)};
  if (state.broken() && query_ticket(event_, ticket)) return false;

  if (imported == nullptr) {
    mapping.wait_for_word(stream, event_.ref().slot, state.word_for(ticket), gate);
    queued.note_word_wait(ticket);
    return true;
  }
  if (queued.ipc_context() != &mapping) context_losses_.follow(event_, mapping);
  queued.set_ipc_context(mapping);
  if (!mapping.wait_for_event(stream, imported, event_.id(), gate))
    throw LimitExceeded("too many waits for ipc events are queued in this context; let its streams catch up");
  // The driver waits for the newest record, which may be one that has no ticket yet.
  const std::uint64_t unnumbered = state.is_owned() ? 1 : 0;
  queued.note_ipc_wait(state.issued() + unnumbered);
  return true;
}

void StreamWaiter::order_after(CUstream stream, std::uint64_t ticket) {
  const CallGuard call(event_);
  TraceScope trace(event_.sinks(), TraceScope::Kind::wait, "block", ticket);
  const StreamScope scope(event_, stream);
  if (const proto::Progress progress = event_.observe();
      progress.completed < ticket && progress.health != proto::Health::broken) {
    queue_ungated_wait(stream, scope.mapping(), ticket);
    report_blocked_on(ticket);
  }
  trace.succeed();
}

void StreamWaiter::queue_ungated_wait(CUstream stream, const ContextMapping& mapping, std::uint64_t ticket) {
  driver::cuda().stream_wait_value(stream, mapping.completed_word(event_.ref().slot),
                                   event_.state().word_for(ticket), CU_STREAM_WAIT_VALUE_GEQ);
  event_.queued_waits().note_word_wait(ticket);
}

void StreamWaiter::have_waits_monitored() {
  if (is_monitored_) return;
  BrokenWaitMonitor::get().watch(event_.shared_from_this());
  is_monitored_ = true;
}

void StreamWaiter::report_blocked_on(std::uint64_t ticket) const {
  proto::HolderEntry& holder = event_.holder();
  if (ticket <= holder.blocked_on.load(std::memory_order_relaxed)) return;
  holder.blocked_since.store(proto::moment(support::Clock::now()), std::memory_order_relaxed);
  holder.blocked_on.store(ticket, std::memory_order_release);
}

}  // namespace cuev::detail
