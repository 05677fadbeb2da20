// The rules that change an event's state. Any process may die between any two steps of them.
// Atomics are sequentially consistent unless they say otherwise.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "proto/table.hpp"

namespace cuev::proto {

enum class Health : std::uint8_t {
  open = 0,
  closed = 1,    // the last recorder closed; a new one reopens it
  lost = 2,      // the last recorder died with nothing pending; a new one reopens it
  orphaned = 3,  // the daemon has gone, and no holder is left to record; one that does reopens it
  broken = 4,    // a record can never complete; for good
};

struct Progress {
  std::uint64_t completed;
  Health health;
};

// Why a process broke an event. For the last two it need be no recorder.
enum class BreakReason : std::uint32_t { died = 0, lost_context = 1, request = 3, took_the_handle = 4 };

struct ProcessInfo {
  std::uint32_t pid = 0;
  std::string program;
  BreakReason reason = BreakReason::died;
  bool is_upstream = false;  // a pending record was behind a wait for this process
};

void write_client(ClientEntry& client_entry, const ProcessInfo& who);
ProcessInfo holder_of(const Table& table, std::uint32_t holder);

// One life of one slot.
struct EventRef {
  std::uint32_t slot = 0;
  std::uint64_t generation = 0;
  // What the completed word held when this life began. The word is never reset, so a stream that reaches an
  // old wait only after the slot has been reused still passes it.
  std::uint64_t base = 0;
};

class EventState {
 public:
  // Beyond every ticket, yet small enough for the driver's cyclic comparison.
  static constexpr std::uint64_t kReleaseTicket = std::uint64_t{1} << 56;

  EventState(const Table& table, EventRef ref)
      : completed_(&table.completed(ref.slot)),
        status_(&table.status(ref.slot)),
        issue_(&table.issue(ref.slot)),
        table_(&table),
        ref_(ref) {}

  // Starts a new life in a slot that nobody uses.
  static EventRef begin(const Table& table, std::uint32_t slot, std::uint64_t generation);

  // The word comes before the status: a break changes the status before it stores the release value, so an
  // open status proves that the word was real.
  [[nodiscard]] Progress observe() const {
    const std::uint64_t ticket = completed_->word.load() - ref_.base;
    if (health_of(status_->status.load()) == Health::open && ticket < kReleaseTicket)
      return {ticket, Health::open};
    return observe_ended();
  }

  [[nodiscard]] Health health() const { return health_of(status_->status.load()); }
  [[nodiscard]] bool broken() const { return health() == Health::broken; }
  [[nodiscard]] std::uint64_t issued() const { return issue_->issued.load(); }
  [[nodiscard]] std::uint64_t word_for(std::uint64_t ticket) const { return ref_.base + ticket; }
  [[nodiscard]] ProcessInfo culprit() const;
  [[nodiscard]] bool may_have_sleeper() const { return status_->epoch.load() % 2 == 1; }

  // Recording: own, join if new, note the ticket in the holder entry, queue the work, issue, disown.
  [[nodiscard]] bool try_own(std::uint32_t holder) const {
    std::uint32_t nobody = 0;
    return issue_->owner.compare_exchange_strong(nobody, holder + 1);
  }
  [[nodiscard]] bool is_owned_by(std::uint32_t holder) const { return issue_->owner.load() == holder + 1; }
  [[nodiscard]] bool is_owned() const { return issue_->owner.load() != 0; }
  void join(HolderEntry& holder) const;
  void issue(std::uint64_t ticket) const { issue_->issued.store(ticket, std::memory_order_release); }
  // A hint that `complete` is coming, so that taking the line from a spinning waiter overlaps the other
  // steps.
  void prepare_to_complete() const { support::prefetch_to_write(completed_); }
  void complete(std::uint64_t ticket) const {
    completed_->word.store(word_for(ticket), std::memory_order_release);
  }
  void disown() const {
    issue_->owner.store(0, std::memory_order_release);
    notify();
  }

  // For a recorder that has changed what its waiters look at. Any number may call it at once.
  void notify() const {
    // Either a sleeper sees the change, or this sees its mark.
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (may_have_sleeper()) wake_and_unmark();
  }

  // Sleeping: announce, look at the state and at `issued` once more, then sleep on what `announce` returned.
  [[nodiscard]] std::uint32_t announce_sleep() const { return status_->epoch.fetch_or(1) | 1; }
  void sleep(std::uint32_t epoch, std::chrono::nanoseconds most) const;
  void wake() const;

  // Polling many events: read the futex, then listen to each and look at it, then sleep on the futex. While
  // `is_quiet` with what `listen` returned, an event has had no record issued and no change of state.
  [[nodiscard]] std::uint32_t listen(std::uint32_t futex) const;
  [[nodiscard]] bool is_quiet(std::uint32_t futex, std::uint32_t epoch) const {
    return (issue_->listening.load() >> futex & 1) != 0 && status_->epoch.load() == epoch;
  }

  // Reads one cache line, and so is only a reason to `observe`.
  [[nodiscard]] bool may_have_completed(std::uint64_t ticket) const {
    return completed_->word.load(std::memory_order_relaxed) - ref_.base >= ticket;
  }

  // Blocking a stream: arm the holder entry's gate, look at the state once more, and only then queue both
  // waits. Returns the gate's base.
  [[nodiscard]] std::uint64_t arm_gate(std::uint32_t holder) const;

  // Of an `ipc` event. Records leave a withdrawn handle alone, so a waiter asks after it has seen its ticket
  // issued. The other two each fail if the other came first.
  [[nodiscard]] bool has_handle() const { return issue_->handle_state.load() != HandleState::withdrawn; }
  [[nodiscard]] bool give_out_handle() const { return settle_handle(HandleState::given_out); }
  [[nodiscard]] bool withdraw_handle() const { return settle_handle(HandleState::withdrawn); }

  void break_for_good(const ProcessInfo& who) const;

  // A holder has left. Breaks the event, and returns true, if it left a record unfinished.
  [[nodiscard]] bool break_if_unfinished(const Table& table, std::uint32_t holder,
                                         const ProcessInfo& who) const;

  // Names who ended the event, unless it is broken.
  void blame(const ProcessInfo& who) const;

  // What a holder failed with, cut to fit. `failure` is empty unless that holder is the culprit.
  void note_failure(std::uint32_t pid, std::string_view text) const;
  [[nodiscard]] std::string failure() const;

  // Gives the event the health `ending`, unless it is broken or has a recorder.
  void end_without_recorder(Health ending, const std::function<bool()>& has_recorder) const;

  // Closes a broken event's gates, and then frees streams from its word. Late GPU writes undo the second, so
  // it must be repeated.
  void release_streams() const;

 private:
  static constexpr std::uint64_t kHealthMask = 0xff;
  static Health health_of(std::uint64_t status) {
    return std::min(static_cast<Health>(status & kHealthMask), Health::broken);
  }

  [[nodiscard]] bool settle_handle(HandleState wanted) const;
  void wake_and_unmark() const;
  void wake_pollers(std::uint64_t futexes) const;
  [[nodiscard]] Progress observe_ended() const;
  [[nodiscard]] std::uint64_t settle_last_good() const;

  CompletedLine* completed_;
  StatusLine* status_;
  IssueLine* issue_;
  const Table* table_;
  EventRef ref_;
};

}  // namespace cuev::proto
