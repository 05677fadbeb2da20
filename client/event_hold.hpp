#pragma once

#include <cuev/shared_event.hpp>

#include "client/description.hpp"
#include "client/event_ended.hpp"
#include "client/hold.hpp"
#include "client/pacer.hpp"
#include "client/span.hpp"
#include "client/stamp_book.hpp"
#include "client/stream_waits.hpp"
#include "client/tracing.hpp"
#include "proto/event_state.hpp"

namespace cuev::detail {

struct Wish {
  std::uint64_t ticket = 0;
  proto::Subject subject = proto::Subject::ticket;

  bool operator==(const Wish&) const = default;
};

// Such as `pid 12 (train.py)`.
std::string describe(const proto::ProcessInfo& who);

// One opening of an event by this process. event_hold.cpp has its life, event_errors.cpp its errors,
// event_host.cpp what threads do with it, event_stream.cpp what streams do, and event_timing.cpp the times of
// its records.
class EventHold : public Hold, public std::enable_shared_from_this<EventHold> {
 public:
  static std::shared_ptr<EventHold> make(const Grant& grant);
  explicit EventHold(const Grant& grant);

  static std::shared_ptr<EventHold> open(const Grant& beside, std::uint64_t id, Timeout timeout);

  // The same, but once the daemon has gone it opens a counter straight from the table, where no slot is
  // reused any more. With no holder entry, the hold can only wait. Throws `NotFound` if the event is not
  // there.
  static std::shared_ptr<EventHold> open_to_wait(const Grant& beside, std::uint64_t id,
                                                 const std::string& name, Timeout timeout);

  [[nodiscard]] bool is_ipc() const { return granted().kind == proto::Kind::ipc; }
  [[nodiscard]] IpcHandle ipc_handle();
  // The result has an opening of its own, which outlasts this one.
  std::shared_ptr<void> subscribe(BrokenCallback callback) const;

  [[nodiscard]] std::uint64_t resolve(std::optional<Ticket> ticket) const {
    return ticket ? ticket->value() : std::max<std::uint64_t>(state_.issued(), 1);
  }

  void trace(TraceAction action, std::optional<Stream> stream = {},
             std::optional<Ticket> ticket = {}) const noexcept {
    if (is_tracing())
      emit({.action = action, .event = trace_id_, .name = name(), .stream = stream, .ticket = ticket});
  }

  // Once the hold is closed the slot may be another event's, so the check must follow the reading.
  [[nodiscard]] proto::Progress observe() const {
    const proto::Progress progress = state_.observe();
    require_open();
    return progress;
  }

  [[nodiscard]] std::uint64_t issued() const;
  [[nodiscard]] std::uint64_t completed() const { return observe().completed; }
  [[nodiscard]] bool query(std::uint64_t wanted);
  std::uint64_t synchronize(std::uint64_t wanted, Pacer pacer);
  std::uint64_t record_from_host(Pacer&& pacer);

  std::uint64_t record(CUstream stream, Pacer pacer);
  void block(CUstream stream, std::uint64_t wanted, Pacer pacer);

  [[nodiscard]] Elapsed elapsed_time(std::uint64_t start, EventHold& other, std::uint64_t end);
  [[nodiscard]] bool has_timing() const { return granted().timing; }

  void close() noexcept;
  // Closes it so that waiters take it for a death.
  void abandon(std::string_view cause) noexcept;
  void close_inherited() noexcept { mark_closed(); }

  // For channels, which explain a failure in their own words.
  enum class Stage { issued, completed };
  static Stage stage_for(bool on_host) { return on_host ? Stage::completed : Stage::issued; }
  [[nodiscard]] proto::Health health() const { return state_.health(); }
  [[nodiscard]] std::string last_recorder() const { return detail::describe(state_.culprit()); }
  // For a channel's `ready` event.
  [[nodiscard]] EventEnded producer_lost(std::uint64_t ticket, proto::Health health) const;
  // Makes a stream wait for an issued ticket, or for a break, which it need not be told of.
  void order_after(CUstream stream, std::uint64_t ticket);
  // A publish whose record will be queued later counts as pending until then.
  void defer_record();
  void end_deferral() { --deferred_; }
  void mark_as_carrying_no_data() { carries_data_ = false; }
  // Before any other thread uses the hold.
  void use_description(std::shared_ptr<const Description> description) {
    description_ = std::move(description);
  }
  [[nodiscard]] std::string described_wait() const { return description_ ? description_->awaited() : ""; }
  void mark_left_writing() const { holder_.left_writing = 1; }
  [[nodiscard]] bool has_lost_daemon() const { return session().lost(); }
  void require_daemon_if_ipc() const {
    if (is_cut_off()) throw_daemon_lost();
  }
  // Also returns when the event ends or the hold is closed. False if the time is up.
  bool wait_quietly(std::uint64_t ticket, Stage stage, Pacer& pacer);
  void require_recordable() const;
  void check_stream(CUstream stream) const;
  void check_can_record(CUstream stream) const;
  // The GPU of an `ipc` event, or of the stream that last recorded through this hold.
  [[nodiscard]] const std::string& recording_gpu() const {
    return is_ipc() ? granted().gpu : recorder_.view->gpu();
  }

  // For waits that are made outside it.
  class Vigil;
  [[nodiscard]] bool has_answer_for(std::uint64_t ticket) const noexcept;
  [[nodiscard]] std::string explain(Wish wish) const;
  [[nodiscard]] Poller& poller() const { return session().poller(); }
  void after_streams(std::function<void(Drained)> then) const { session().after_streams(std::move(then)); }

  // For the event monitor.
  [[nodiscard]] proto::EventRef ref() const { return {granted().slot, granted().object, granted().base}; }
  [[nodiscard]] std::uint32_t holder() const { return granted().holder; }
  [[nodiscard]] bool is_inside_record() const { return state_.is_owned_by(granted().holder); }
  [[nodiscard]] bool has_pending_record() const;
  [[nodiscard]] bool has_stuck_a_stream() const;
  [[nodiscard]] bool retired();
  [[nodiscard]] std::optional<EventEnded> broken_error() const;
  void release_gpu_resources();
  void mark_leaving() const { holder_.leaving = 1; }
  void mark_left() const { holder_.left = 1; }
  void wake_callers() const;

  // For the wait monitor.
  [[nodiscard]] EventId event_id() const { return {table_id(), object()}; }
  [[nodiscard]] StreamWaits& stream_waits() { return stream_waits_; }
  [[nodiscard]] bool carries_data() const { return carries_data_; }
  [[nodiscard]] bool may_have_record_after(std::uint64_t order) const;
  [[nodiscard]] EventEnded broken_wait_error(std::uint64_t ticket) const;
  void break_for(const proto::ProcessInfo& who);
  void mark_failed(std::string_view cause) const;

  // For the context-loss monitor.
  [[nodiscard]] const proto::EventState& state() const { return state_; }
  void break_for(proto::BreakReason reason);
  void disclaim_late_writes() const { holder_.last_ticket = 0; }

 private:
  static constexpr std::uint32_t kNoHolderEntry = std::uint32_t{1} << 31;

  class Call;
  class Note;
  class Ownership;
  class StreamScope;
  class Import;

  static std::shared_ptr<EventHold> make_seatless(Grant grant);

  // An `ipc` event ends with its daemon, unless a standby takes over. A counter carries on.
  [[nodiscard]] bool is_cut_off() const { return is_ipc() && session().lost(); }
  std::uint64_t queue_record(CUstream stream, Pacer& pacer);
  void have_waits_monitored();
  bool queue_wait(CUstream stream, std::uint64_t wanted, Pacer& pacer);
  bool queue_gated_wait(CUstream stream, ContextView& view, CUevent event, std::uint64_t ticket,
                        std::uint64_t completed);
  void note_blocked_on(std::uint64_t ticket) const;
  void check_not_tainted() {
    if (WaitMonitor::has_broken_waits() && carries_data_) Process::get().wait_monitor().check_record(*this);
  }
  void wait_on_word(CUstream stream, const ContextView& view, std::uint64_t ticket);
  [[nodiscard]] bool has_left_the_streams();

  // The newest completed ticket if `ticket` has reached `stage`; none if it still may; else throws.
  [[nodiscard]] std::optional<std::uint64_t> look(std::uint64_t ticket, Stage stage) const;
  [[nodiscard]] std::optional<std::uint64_t> spin(std::uint64_t ticket, Stage stage,
                                                  const Pacer& pacer) const;
  std::uint64_t wait(std::uint64_t ticket, Stage stage, Pacer& pacer);
  void sleep_until_issued(std::uint64_t ticket, const Pacer& pacer) const;
  [[nodiscard]] bool try_own() const;
  void take_ownership(Pacer& pacer);
  void wait_for_ownership(Pacer& pacer);
  [[nodiscard]] proto::Timestamp::Reading stamp_of(std::uint64_t ticket);
  void require_home(const StreamScope& scope) const;
  // Null if the event does without its handle.
  CUevent imported_event(const StreamScope& scope);
  [[nodiscard]] bool is_losing_its_handle() const;

  [[nodiscard]] bool is_in_channel() const { return session().table().issue(granted().slot).in_channel != 0; }
  [[nodiscard]] std::string describe_channel() const;
  // Who broke it, and how. `role` is what to call a recorder.
  [[nodiscard]] std::string blame(const char* role) const;
  [[nodiscard]] std::string how_it_died() const;
  [[nodiscard]] EventEnded peer_lost(std::uint64_t ticket, proto::Health health) const;
  [[noreturn]] void throw_ended(std::uint64_t ticket, proto::Health health) const;
  [[noreturn]] void throw_daemon_lost() const;
  [[noreturn]] void throw_timeout(std::uint64_t ticket, const Pacer& pacer) const;

  proto::EventState state_;
  proto::HolderEntry& holder_;
  StreamWaits stream_waits_;
  IpcHandle handle_;
  std::unique_ptr<StampBook> stamps_;
  Audience audience_;
  std::shared_ptr<const Description> description_;
  std::uint64_t trace_id_ = next_event_id();
  std::atomic<std::uint32_t> calls_{0};
  std::atomic<std::uint64_t> last_host_ticket_{0};
  std::atomic<std::uint64_t> highest_queued_wait_{0};
  std::atomic<std::uint64_t> highest_ipc_wait_{0};
  std::atomic<std::uint64_t> last_record_order_{0};  // the `wait_order` after its newest record on a stream
  std::atomic<std::uint32_t> deferred_{0};
  std::atomic<bool> carries_data_{true};
  std::atomic<bool> is_monitored_{false};
  std::shared_ptr<std::atomic<Drained>> drained_;  // the event monitor's

  // Of the last wait that showed in the table.
  struct {
    std::atomic<std::uint64_t> ticket{0};
    std::atomic<std::uint32_t> since{0};
    std::atomic<std::uint32_t> until{0};
    std::atomic<std::uint32_t> logged_since{0};
  } last_note_;

  // Guarded by the event's owner word.
  struct {
    bool joined = false;
    const ContextView* view = nullptr;
    unsigned long long stream_id = 0;
    const ContextView* trail_view = nullptr;
    Sentry::Trail* trail = nullptr;
  } recorder_;

  std::mutex importing_;
  std::shared_ptr<Import> import_;
  std::atomic<const ContextView*> waits_queued_in_{nullptr};
};

// Keeps the slot and the holder entry from being given back while a call may write to them.
class EventHold::Call {
 public:
  explicit Call(EventHold& hold) : counted_(hold.calls_) { hold.require_open(); }

  // The caller must then check that the hold is open.
  Call(EventHold& hold, std::nothrow_t /*tag*/) : counted_(hold.calls_) {}

 private:
  struct Counted {
    explicit Counted(std::atomic<std::uint32_t>& counter) : calls(counter) { ++calls; }
    Counted(const Counted&) = delete;
    Counted& operator=(const Counted&) = delete;
    ~Counted() { --calls; }
    std::atomic<std::uint32_t>& calls;
  } counted_;
};

// Being the one thread, of all processes, that is inside `record`.
class EventHold::Ownership {
 public:
  Ownership(EventHold& hold, Pacer& pacer) : state_(hold.state_) { hold.take_ownership(pacer); }
  Ownership(const Ownership&) = delete;
  Ownership& operator=(const Ownership&) = delete;
  ~Ownership() { state_.disown(); }

 private:
  const proto::EventState& state_;
};

}  // namespace cuev::detail
