// What becomes of a stream wait whose event breaks. Its gate (proto/gate.hpp) holds the work behind it back.
// This breaks the process's own records that may be behind it too, opens the gate once the program has been
// told, and ends a process that cannot be.
#pragma once

#include <boost/circular_buffer.hpp>
#include <cuev/binding.hpp>
#include <memory>
#include <mutex>

#include "client/event/core/event_ended.hpp"
#include "client/event/core/queued_waits.hpp"
#include "client/event/monitor/stuck_streams.hpp"
#include "client/process/fork.hpp"
#include "support/deadline.hpp"

namespace cuev::detail {

class EventCore;

struct BrokenWaitState {
  std::shared_ptr<EventCore> event;
  QueuedWaits::Entry wait;
  EventEnded error;
  proto::ProcessInfo culprit;
  bool is_for_good_ticket;  // but the driver waits for an `ipc` event's newest record

  std::atomic<bool> told{false};    // the process has been
  std::atomic<bool> raised{false};  // in the thread that queued it
  bool told_while_open = false;
  bool released = false;
  bool interrupted = false;
  std::chrono::nanoseconds age{};  // without the time for which the process was stopped
};

// One for a process. Its thread runs while any open event has had a stream wait, and never calls CUDA.
class BrokenWaitMonitor {
 public:
  using Interrupt = void (*)(const binding::BrokenWait&);
  static inline std::atomic<Interrupt> interrupt{nullptr};

  static BrokenWaitMonitor& get() { return PerProcess<BrokenWaitMonitor>::get(); }

  // Whether any wait is broken. The two checks below are needed only then.
  static bool has_broken_waits() { return broken_count.load() != 0; }
  static void reset_after_fork() { broken_count = 0; }

  void watch(std::shared_ptr<EventCore> event);

  // If this thread's work has run on bad data without its knowing, breaks `recorded` and throws. A record on
  // a stream must have its ticket in the holder entry by now: then either this sees the release, or that sees
  // the ticket.
  void check_record(EventCore& recorded);

  // For a thread that is in a long wait for something else, and so would not ask in time.
  void raise_if_overdue();

  // The error is about to reach the program on this thread.
  void note_raised(const EventEnded& error);

  // Runs an `on_broken` callback. The work stays held back until it has returned.
  void tell_by(const std::function<void()>& callback, const EventEnded& error);

  void release(BrokenWaitState& state);
  void mark_reached(BrokenWaitState& state, pid_t thread_id);

  // The process is exiting, and gets a time limit for that if a stream is stuck.
  void limit_exit(int status);
  [[nodiscard]] bool has_stuck_stream();

 private:
  using State = BrokenWaitState;

  // One death often breaks several events, not all at once. The program need hear of it only once.
  struct Notification {
    std::uint32_t culprit_pid;
    std::uint64_t order;
    pid_t thread_id;  // 0 for a callback
  };

  void run();
  std::vector<binding::BrokenWait> look(std::chrono::nanoseconds elapsed);
  void collect();
  void add(const std::shared_ptr<EventCore>& event, QueuedWaits::Entry wait);
  std::vector<State*> concerned_by(const EventEnded& error);
  void tell(const EventEnded& error, pid_t thread_id);
  void tell(State& state, pid_t thread_id);
  void release_locked(State& state);
  void open_gate_if_released(EventCore& event) const;
  [[nodiscard]] const State* find_stuck() const;

  static inline std::atomic<std::size_t> broken_count{0};

  std::mutex mutex_;
  bool running_ = false;
  std::vector<std::shared_ptr<EventCore>> events_;
  std::vector<std::shared_ptr<State>> states_;
  boost::circular_buffer<Notification> notifications_{64};
  StalledRecords stalled_records_;
  ExitLimit exit_limit_;
};

void note_raised(const EventEnded& error);

// Goes around each public call that can throw `PeerLost`. Inner code may catch one, which tells nobody.
template <class Call>
auto public_call(const Call& call) {
  try {
    return call();
  } catch (const EventEnded& error) {
    note_raised(error);
    throw;
  }
}

}  // namespace cuev::detail
