#pragma once

#include <algorithm>
#include <atomic>
#include <cuev/stream.hpp>
#include <cuev/ticket.hpp>
#include <memory>
#include <new>
#include <optional>
#include <string_view>

#include "client/connection/open_object.hpp"
#include "client/event/core/event_ended.hpp"
#include "client/event/core/event_wording.hpp"
#include "client/event/core/queued_waits.hpp"
#include "client/trace/trace_callbacks.hpp"
#include "client/trace/trace_scope.hpp"
#include "proto/event_state.hpp"

namespace cuev::detail {

class ContextMappings;

// How far a ticket has come.
enum class Stage { issued, completed };

// A thread needs the work done, and a stream only queued.
inline Stage stage_for(bool on_host) { return on_host ? Stage::completed : Stage::issued; }

// Where an opening's records stand among the process's stream waits, so that a broken wait can break those
// that may be behind it.
struct RecordOrder {
  std::atomic<std::uint64_t> last{0};      // the `wait_order` after the newest record on a stream
  std::atomic<std::uint32_t> deferred{0};  // records that will be queued later, and count as pending
  std::atomic<bool> carries_data{true};
};

// The last wait that showed in the table, which the next may turn out to continue. Times are `moment`s.
struct LastReportedWait {
  std::atomic<std::uint64_t> ticket{0};
  std::atomic<std::uint32_t> since{0};
  std::atomic<std::uint32_t> until{0};
  std::atomic<std::uint32_t> logged_since{0};
};

// The state of one opening of an event, which waits, records and monitors share. It never calls CUDA.
class EventCore : public OpenObject, public std::enable_shared_from_this<EventCore> {
 public:
  // The holder entry of an opening that has none, and so can only wait.
  static constexpr std::uint32_t kNoHolder = std::uint32_t{1} << 31;

  EventCore(const OpenResult& opened, std::shared_ptr<const EventWording> wording);
  EventCore(const EventCore&) = delete;
  EventCore& operator=(const EventCore&) = delete;

  [[nodiscard]] bool is_ipc() const { return kind() == proto::Kind::ipc; }
  [[nodiscard]] EventId event_id() const { return {table_id(), object()}; }
  [[nodiscard]] proto::EventRef ref() const { return {details_.slot, object(), details_.base}; }
  [[nodiscard]] std::uint32_t holder_index() const { return details_.holder; }

  [[nodiscard]] const proto::EventState& state() const { return state_; }
  [[nodiscard]] proto::HolderEntry& holder() const { return holder_; }
  [[nodiscard]] QueuedWaits& queued_waits() { return queued_waits_; }
  [[nodiscard]] std::atomic<std::uint32_t>& threads_at_exit_gate() { return threads_at_exit_gate_; }
  [[nodiscard]] RecordOrder& record_order() { return record_order_; }
  [[nodiscard]] LastReportedWait& last_reported_wait() { return last_reported_wait_; }
  [[nodiscard]] ContextMappings& contexts() const { return contexts_; }
  [[nodiscard]] const TraceSinks& sinks() const { return sinks_; }
  // Null for an event that the program uses by itself.
  [[nodiscard]] const std::shared_ptr<const EventWording>& wording() const { return wording_; }

  // Once the opening is closed the slot may be another event's, so the check must follow the reading.
  [[nodiscard]] proto::Progress observe() const {
    const proto::Progress progress = state_.observe();
    require_open();
    return progress;
  }
  [[nodiscard]] std::uint64_t issued() const;
  [[nodiscard]] std::uint64_t completed() const { return observe().completed; }
  [[nodiscard]] proto::Health health() const { return state_.health(); }
  // With no ticket, a wait is for the newest record, or for the first.
  [[nodiscard]] std::uint64_t resolve(std::optional<Ticket> ticket) const {
    return ticket ? ticket->value() : std::max<std::uint64_t>(state_.issued(), 1);
  }
  // Whether a wait for the ticket would return or throw at once.
  [[nodiscard]] bool has_answer_for(std::uint64_t ticket) const noexcept;

  [[nodiscard]] bool has_lost_daemon() const { return session().lost(); }
  // An `ipc` event ends with its daemon, unless a standby takes over. A counter carries on.
  [[nodiscard]] bool is_cut_off() const { return is_ipc() && has_lost_daemon(); }

  [[nodiscard]] bool has_pending_record() const;
  [[nodiscard]] bool may_have_record_after(std::uint64_t order) const;

  void break_for(const proto::ProcessInfo& who);
  // Blames this process.
  void break_for(proto::BreakReason reason);
  // From now on, this opening's end counts as a death.
  void mark_failed(std::string_view cause) const;
  // None of this process's streams can write to the event any more.
  void disclaim_late_writes() const { holder_.last_ticket = 0; }

  [[nodiscard]] bool has_callers() const { return calls_ > 0; }
  void wake_callers() const;

  void trace(TraceAction action, std::optional<Stream> stream = {},
             std::optional<Ticket> ticket = {}) const noexcept {
    if (is_tracing())
      emit({.action = action, .event = trace_id_, .name = name(), .stream = stream, .ticket = ticket});
  }

  // For a closed opening. Once its calls have returned and its GPU work has retired, this frees what it has
  // in CUDA and returns true.
  virtual bool release_if_retired() = 0;

 protected:
  ~EventCore() = default;

 private:
  friend class CallGuard;

  proto::EventDetails details_;
  proto::EventState state_;
  proto::HolderEntry& holder_;
  std::atomic<std::uint32_t> calls_{0};
  std::atomic<std::uint32_t> threads_at_exit_gate_{0};
  TraceSinks sinks_;
  RecordOrder record_order_;
  QueuedWaits queued_waits_;
  LastReportedWait last_reported_wait_;
  ContextMappings& contexts_;
  std::shared_ptr<const EventWording> wording_;
  std::uint64_t trace_id_ = next_event_id();
};

// Keeps the slot and the holder entry from being given back while a call may write to them.
class CallGuard {
 public:
  explicit CallGuard(EventCore& event) : CallGuard(event, std::nothrow) { event.require_open(); }
  // The caller must then check that the event is open.
  CallGuard(EventCore& event, std::nothrow_t /*tag*/) : calls_(event.calls_) { ++calls_; }
  CallGuard(const CallGuard&) = delete;
  CallGuard& operator=(const CallGuard&) = delete;
  ~CallGuard() { --calls_; }

 private:
  std::atomic<std::uint32_t>& calls_;
};

}  // namespace cuev::detail
