#include "client/event/monitor/broken_wait_monitor.hpp"

#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <cuev/exit.hpp>
#include <span>

#include "client/base/background_thread.hpp"
#include "client/base/warnings.hpp"
#include "client/event/core/context_mapping.hpp"
#include "client/event/core/event_core.hpp"
#include "client/event/core/event_errors.hpp"
#include "client/event/monitor/event_monitor.hpp"
#include "client/wait/interrupts.hpp"
#include "support/format.hpp"
#include "support/thread_id.hpp"

namespace cuev::detail {
namespace {

using namespace std::chrono_literals;
using std::chrono::nanoseconds;
using support::Clock;

constexpr nanoseconds kQuietInterval = 20ms;
constexpr nanoseconds kBusyInterval = 5ms;
// A longer gap between two looks means that the process was stopped.
constexpr nanoseconds kLongestInterval = 250ms;
// Time for a thread that is asking already to get the error from its own call.
constexpr nanoseconds kInterruptAfter = 15ms;
constexpr nanoseconds kRaiseElsewhereAfter = 1s;
constexpr nanoseconds kEndAfter = 4s;

proto::ProcessInfo as_upstream(proto::ProcessInfo who) {
  who.is_upstream = true;
  return who;
}

// A channel's releases carry no data, and are only delayed.
void break_records_behind(const BrokenWaitState& state) {
  for_each_open_event([&](EventCore& event) {
    if (event.record_order().carries_data && event.may_have_record_after(state.wait.first_order))
      event.break_for(as_upstream(state.culprit));
  });
}

[[noreturn]] void end_process(const BrokenWaitState& state) {
  warn(support::format(
      "ending pid {} with status {}, because its GPU work is behind a broken wait and it could "
      "not be told: {}. To handle this, call synchronize for the ticket before waiting for the "
      "GPU, and catch PeerLost; or subscribe with on_broken",
      ::getpid(), peer_lost_exit_status, state.error.what()));
  report_process_failure(support::format("PeerLost for {}", describe(state.culprit)));
  ::_exit(peer_lost_exit_status);
}

bool is_over(const BrokenWaitState& state) {
  if (state.event->queued_waits().has_stuck_a_stream()) return false;
  if (!state.released) return false;
  // Closing the event after being told shows that the program has dealt with it.
  return state.raised || state.is_for_good_ticket || (state.told_while_open && state.event->closed()) ||
         !support::signal_thread(state.wait.thread_id, 0);
}

void mark_told(BrokenWaitState& state) {
  if (!state.told.exchange(true)) state.told_while_open = !state.event->closed();
}

__attribute__((constructor)) void install_broken_wait_hooks() {
  ::pthread_atfork(nullptr, nullptr, BrokenWaitMonitor::reset_after_fork);
  Interrupts::library_check = [] {
    if (BrokenWaitMonitor::has_broken_waits()) BrokenWaitMonitor::get().raise_if_overdue();
  };
}

}  // namespace

void BrokenWaitMonitor::watch(std::shared_ptr<EventCore> event) {
  const std::lock_guard lock(mutex_);
  events_.push_back(std::move(event));
  if (!running_) start_background_thread("cuev-waits", [this] { run(); });
  running_ = true;
}

void BrokenWaitMonitor::run() {
  auto last = Clock::now();
  std::unique_lock lock(mutex_);
  while (!events_.empty() || !states_.empty()) {
    const auto now = Clock::now();
    const auto due = look(std::min<nanoseconds>(now - std::exchange(last, now), kLongestInterval));
    const bool busy = std::ranges::any_of(states_, [](const auto& state) { return !state->released; });
    lock.unlock();
    for (const binding::BrokenWait& wait : due) interrupt.load()(wait);
    std::this_thread::sleep_for(busy ? kBusyInterval : kQuietInterval);
    lock.lock();
  }
  running_ = false;
}

// Returns the waits whose threads are now to be interrupted.
std::vector<binding::BrokenWait> BrokenWaitMonitor::look(nanoseconds elapsed) {
  for (const auto& state : states_) state->age += elapsed;
  collect();
  std::vector<binding::BrokenWait> due;
  for (const auto& state : states_) {
    const bool stuck = state->event->queued_waits().has_stuck_a_stream();
    if (state->is_for_good_ticket && !stuck && !std::exchange(state->released, true))
      open_gate_if_released(*state->event);
    if (!state->released) break_records_behind(*state);
    if (state->age >= kEndAfter && state->told) release_locked(*state);
    if (state->age >= kEndAfter && !state->told && (stuck || !state->released)) end_process(*state);
    const bool is_due = interrupt != nullptr && state->age >= kInterruptAfter && !state->released;
    if (is_due && !std::exchange(state->interrupted, true)) due.emplace_back(state);
  }
  if (const State* stuck = find_stuck()) {
    stalled_records_.look(elapsed, as_upstream(stuck->culprit));
    exit_limit_.look(elapsed);
  }
  std::erase_if(states_, [](const auto& state) { return is_over(*state); });
  broken_count = states_.size();
  return due;
}

// Any thread may be the first to learn of a break.
void BrokenWaitMonitor::collect() {
  std::erase_if(events_, [](const auto& event) { return event->queued_waits().is_retired(); });
  const std::size_t known = states_.size();
  for (const auto& event : events_) {
    if (!event->state().broken()) continue;
    for (const auto& wait : event->queued_waits().take_broken(event->queued_waits().has_stuck_a_stream()))
      add(event, wait);
  }
  broken_count = states_.size();
  for (const auto& state : std::span(states_).subspan(known)) {
    for (const Notification& earlier : notifications_) {
      if (earlier.culprit_pid == state->culprit.pid && earlier.order >= state->wait.last_order)
        tell(*state, earlier.thread_id);
    }
    // A lost context runs nothing, and every CUDA call there says so.
    if (state->wait.mapping->is_lost()) tell(*state, state->wait.thread_id);
  }
}

void BrokenWaitMonitor::add(const std::shared_ptr<EventCore>& event, QueuedWaits::Entry wait) {
  const std::uint64_t first_bad = event->state().observe().completed + 1;
  if (event->is_ipc()) {
    wait.first_order = 0;  // a wait for a good ticket may be stuck too
    // Being the newest handler, it runs before the program's own.
    [[maybe_unused]] static const int installed = ::on_exit(
        [](int status, void* /*argument*/) { BrokenWaitMonitor::get().limit_exit(status); }, nullptr);
  }
  EventEnded error = broken_error(*event, std::max(wait.ticket, first_bad));
  error.is_for_earlier_wait = true;
  states_.push_back(std::shared_ptr<State>(
      new State{event, wait, error, event->state().culprit(), wait.ticket < first_bad}));
}

void BrokenWaitMonitor::release_locked(State& state) {
  if (std::exchange(state.released, true)) return;
  break_records_behind(state);
  open_gate_if_released(*state.event);
}

void BrokenWaitMonitor::open_gate_if_released(EventCore& event) const {
  const auto holds_back = [&](const auto& state) { return state->event.get() == &event && !state->released; };
  if (std::ranges::none_of(states_, holds_back)) event.queued_waits().open_gate();
}

const BrokenWaitState* BrokenWaitMonitor::find_stuck() const {
  const auto stuck = std::ranges::find_if(
      states_, [](const auto& state) { return state->event->queued_waits().has_stuck_a_stream(); });
  return stuck != states_.end() ? stuck->get() : nullptr;
}

bool BrokenWaitMonitor::has_stuck_stream() {
  const std::lock_guard lock(mutex_);
  return find_stuck() != nullptr;
}

void BrokenWaitMonitor::limit_exit(int status) {
  const std::lock_guard lock(mutex_);
  exit_limit_.start(status);
}

void BrokenWaitMonitor::check_record(EventCore& recorded) {
  const std::lock_guard lock(mutex_);
  for (const auto& state : states_) {
    if (!state->released || state->raised || state->wait.thread_id != this_thread_id() || is_over(*state))
      continue;
    recorded.break_for(as_upstream(state->culprit));
    throw state->error;
  }
}

void BrokenWaitMonitor::raise_if_overdue() {
  const std::lock_guard lock(mutex_);
  for (const auto& state : states_) {
    if (state->raised || state->wait.thread_id != this_thread_id()) continue;
    if (!state->interrupted && (state->told || state->age < kRaiseElsewhereAfter)) continue;
    const EventEnded error = state->error;
    tell(error, this_thread_id());
    throw EventEnded(error);
  }
}

// An error covers the other waits that the same process broke, if it is itself about a broken wait or about a
// record behind one.
std::vector<BrokenWaitState*> BrokenWaitMonitor::concerned_by(const EventEnded& error) {
  collect();
  const auto is_its_own = [&](const auto& state) { return state->error.event == error.event; };
  const bool covers_others =
      error.culprit_pid != 0 && (error.is_upstream || std::ranges::any_of(states_, is_its_own));
  std::vector<State*> concerned;
  for (const auto& state : states_) {
    if (is_its_own(state) || (covers_others && state->culprit.pid == error.culprit_pid))
      concerned.push_back(state.get());
  }
  return concerned;
}

void BrokenWaitMonitor::tell(const EventEnded& error, pid_t thread_id) {
  const std::vector<State*> concerned = concerned_by(error);
  if (!concerned.empty() && error.culprit_pid != 0)
    notifications_.push_back({error.culprit_pid, wait_order, thread_id});
  for (State* state : concerned) tell(*state, thread_id);
}

void BrokenWaitMonitor::tell(State& state, pid_t thread_id) {
  mark_told(state);
  if (state.wait.thread_id == thread_id) state.raised = true;
  if (state.raised || interrupt == nullptr) release_locked(state);
}

void BrokenWaitMonitor::note_raised(const EventEnded& error) {
  const std::lock_guard lock(mutex_);
  tell(error, this_thread_id());
}

void BrokenWaitMonitor::tell_by(const std::function<void()>& callback, const EventEnded& error) {
  std::unique_lock lock(mutex_);
  for (State* state : concerned_by(error)) mark_told(*state);  // however long the callback takes
  lock.unlock();
  callback();
  lock.lock();
  tell(error, 0);
}

void BrokenWaitMonitor::release(State& state) {
  const std::lock_guard lock(mutex_);
  release_locked(state);
}

void BrokenWaitMonitor::mark_reached(State& state, pid_t thread_id) {
  const std::lock_guard lock(mutex_);
  tell(state.error, thread_id);
  tell(state, thread_id);
  release_locked(state);
}

void note_raised(const EventEnded& error) { BrokenWaitMonitor::get().note_raised(error); }

}  // namespace cuev::detail
