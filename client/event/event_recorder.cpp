#include "client/event/event_recorder.hpp"

#include <utility>

#include "client/base/cpu_relax.hpp"
#include "client/connection/open_object.hpp"
#include "client/event/core/event_errors.hpp"
#include "client/event/core/wait_report.hpp"
#include "client/event/host_wait.hpp"
#include "client/event/monitor/broken_wait_monitor.hpp"
#include "client/process/exit_gate.hpp"
#include "client/trace/trace_scope.hpp"
#include "support/format.hpp"

namespace cuev::detail {

// Being the one thread, of all processes, that is inside `record`. The lock is the event's owner word.
class EventRecorder::RecordLock {
 public:
  RecordLock(EventRecorder& recorder, Backoff& backoff) : event_(recorder.event_) {
    require_recordable(event_);
    if (!try_lock()) wait_for_lock(backoff);
    if (!std::exchange(recorder.has_joined_, true)) event_.state().join(event_.holder());
  }
  RecordLock(const RecordLock&) = delete;
  RecordLock& operator=(const RecordLock&) = delete;
  ~RecordLock() { event_.state().disown(); }

 private:
  [[nodiscard]] bool try_lock() const {
    return exit_gate.try_pass(event_.threads_at_exit_gate(),
                              [&] { return event_.state().try_own(event_.holder_index()); });
  }

  // An owner that dies never lets go, but its death breaks the event.
  [[gnu::cold]] void wait_for_lock(Backoff& backoff) const {
    WaitReport report(event_, {event_.state().issued() + 1, proto::Subject::turn});
    for (require_recordable(event_); !try_lock(); require_recordable(event_)) {
      event_.require_open();
      require_daemon_if_ipc(event_);
      if (!backoff.advance()) {
        throw TimeoutError(support::format(
            "timed out recording {}: another thread or process is inside record; check that it is not "
            "stopped, or allow longer",
            event_.describe()));
      }
      if (backoff.waited() > kLongSpin) report.refresh(backoff);
      backoff.nap();
      for (int pauses = 0; pauses < backoff.looks_this_round(); ++pauses) relax_cpu();
    }
  }

  EventCore& event_;
};

std::uint64_t EventRecorder::record_from_host(Backoff&& backoff) {
  const proto::EventState& state = event_.state();
  state.prepare_to_complete();
  const CallGuard call(event_);
  if (ipc_ != nullptr) {
    throw InvalidArgument(support::format(
        "{} is an ipc event, which only a stream can record; use create_counter to record from the host",
        event_.describe()));
  }
  // The long wait comes before taking the lock, which would hold up other recorders and make this process's
  // death break the event. The second wait is only for records that slipped in between.
  const auto wait_for_earlier = [&] {
    const std::uint64_t newest = state.issued();
    // Knowing it saves fetching the word from the core of whoever is spinning on it.
    const bool known_complete = newest == last_host_ticket_.load(std::memory_order_relaxed);
    if (!known_complete && state.observe().completed < newest) {
      wait_for_ticket(event_, newest, Stage::completed, backoff);
      backoff.check_for_interrupt();
    }
    return newest;
  };
  TraceScope trace(event_.sinks(), TraceScope::Kind::record, "record", 0);
  check_not_behind_broken_wait();
  wait_for_earlier();
  const RecordLock lock(*this, backoff);
  const std::uint64_t ticket = wait_for_earlier() + 1;
  if (timestamps_ != nullptr) timestamps_->stamp_on_host(ticket);
  state.issue(ticket);
  state.complete(ticket);
  last_host_ticket_.store(ticket, std::memory_order_relaxed);
  return trace.succeed(ticket);
}

std::uint64_t EventRecorder::record(CUstream stream, Backoff backoff) {
  const CallGuard call(event_);
  TraceScope trace(event_.sinks(), TraceScope::Kind::record, "record", 0);
  try {
    return trace.succeed(queue_record(stream, backoff));
  } catch (const CudaError& error) {
    if (driver::is_sticky(error.code()) && event_.holder().recorder != 0)
      event_.break_for(proto::BreakReason::lost_context);
    throw;
  }
}

std::uint64_t EventRecorder::queue_record(CUstream stream, Backoff& backoff) {
  using driver::cuda;
  const proto::EventState& state = event_.state();
  proto::HolderEntry& holder = event_.holder();
  require_daemon_if_ipc(event_);
  const StreamScope scope(event_, stream);
  ContextMapping& mapping = scope.mapping();
  require_home(scope);
  CUevent imported = ipc_ != nullptr ? ipc_->event_in(mapping) : nullptr;
  unsigned long long stream_id = 0;
  cuda().stream_get_id(stream, &stream_id);
  const CUdeviceptr word = mapping.completed_word(event_.ref().slot);
  const Timestamps::Writer* writer = timestamps_ != nullptr ? &timestamps_->writer_for(mapping) : nullptr;

  const RecordLock lock(*this, backoff);
  if (followed_mapping_ != &mapping) {
    followed_ticket_ = &context_losses_.follow(event_, mapping);
    followed_mapping_ = &mapping;
  }
  const std::uint64_t previous = state.issued();
  const std::uint64_t ticket = previous + 1;
  const std::uint64_t own_previous = holder.last_ticket.load(std::memory_order_relaxed);
  const bool follows_on_same_stream = own_previous == previous && last_mapping_ == &mapping &&
                                      last_stream_id_ == stream_id && stream != CU_STREAM_PER_THREAD;
  event_.record_order().last.store(UINT64_MAX, std::memory_order_relaxed);
  holder.last_ticket = ticket;
  try {
    check_not_behind_broken_wait();
    const std::uint64_t completed = follows_on_same_stream ? previous : state.observe().completed;
    if (completed < previous) {
      // The driver would make the stream wait for another's record anyway, and for good if that one dies.
      if (imported != nullptr && own_previous != previous)
        waiter_.queue_gated_wait(stream, mapping, imported, previous, completed);
      waiter_.queue_ungated_wait(stream, mapping, previous);
    }
    if (writer != nullptr) timestamps_->stamp_on(stream, *writer, ticket);
    if (imported != nullptr) cuda().event_record(imported, stream);
    cuda().stream_write_value(stream, word, state.word_for(ticket), CU_STREAM_WRITE_VALUE_DEFAULT);
  } catch (const Error&) {
    holder.last_ticket = own_previous;
    rethrow_with("cannot record " + event_.describe());
  }
  event_.record_order().last.store(wait_order.load(), std::memory_order_release);
  followed_ticket_->store(ticket, std::memory_order_release);
  last_mapping_ = &mapping;
  last_stream_id_ = stream_id;
  state.issue(ticket);
  mapping.watch_for_fault(stream);
  return ticket;
}

void EventRecorder::require_home(const StreamScope& scope) const {
  if (ipc_ == nullptr || scope.is_home_of(event_)) return;
  const std::string& gpu = scope.mapping().gpu();
  throw InvalidArgument(support::format(
      "{} is on {}, but the stream is {} {}; record on a stream of the event's GPU, or use a counter",
      event_.describe(), event_.gpu(), gpu == event_.gpu() ? "not of the primary context of" : "on", gpu));
}

void EventRecorder::check_can_record(CUstream stream) const { require_home(StreamScope(event_, stream)); }

void EventRecorder::begin_deferral() {
  ++event_.record_order().deferred;
  check_not_behind_broken_wait();
}

inline void EventRecorder::check_not_behind_broken_wait() {
  if (BrokenWaitMonitor::has_broken_waits() && event_.record_order().carries_data)
    BrokenWaitMonitor::get().check_record(event_);
}

}  // namespace cuev::detail
