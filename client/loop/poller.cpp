#include "client/loop/poller.hpp"

#include "client/base/background_thread.hpp"
#include "client/base/callback.hpp"
#include "client/base/warnings.hpp"
#include "client/connection/session.hpp"
#include "client/event/core/event_core.hpp"
#include "client/event/core/event_errors.hpp"
#include "client/event/core/wait_report.hpp"
#include "client/loop/condition.hpp"
#include "client/process/fork.hpp"
#include "client/trace/trace_callbacks.hpp"
#include "proto/futex.hpp"

namespace cuev::detail {
namespace {

using namespace std::chrono_literals;
using std::chrono::nanoseconds;
using support::Clock;

// How often every condition is asked, whatever the table says. Also how long an idle thread stays.
constexpr nanoseconds kThoroughEvery = 1s;
constexpr nanoseconds kShortestPollerNap = 20us;
// Longer than a waiting thread's, which keeps a thousand pending records under 2% of a core.
constexpr nanoseconds kLongestPollerNap = 5ms;
// The futex names only the last event that woke it, so a round looks at every watch. After this many, which
// take a few microseconds, it lets callers and newer wake-ups go first.
constexpr int kLooksAtOnce = 256;

}  // namespace

struct Poller::Watch {
  // Enough to tell, without asking the condition, that it is still not ready.
  struct Armed {
    proto::EventState state;
    std::uint32_t epoch;
    std::uint64_t ticket;

    [[nodiscard]] bool may_have_completed() const { return state.may_have_completed(ticket); }
  };

  [[nodiscard]] bool is_unchanged(std::uint32_t futex) const {
    return armed && armed->state.is_quiet(futex, armed->epoch) &&
           (!napping_since || !armed->may_have_completed());
  }

  // It has left the list by now, where `forget` would have found it.
  void call_unless_dropped() const {
    if (!subscription.expired()) call_contained("an on_ready", callback);
  }

  std::uint64_t id = 0;
  std::optional<Armed> armed;
  std::optional<Clock::time_point> napping_since;  // while what would end it wakes no futex
  std::shared_ptr<Condition> condition;
  std::function<void()> callback;
  std::weak_ptr<void> subscription;
  Clock::time_point started;
  bool logs = false;
  std::optional<ExternalWait> report;
};

struct Poller::Round {
  Clock::time_point now = Clock::now();
  std::uint32_t wakes = 0;  // when the likeliest was last looked at
  bool thorough = false;
  std::uint64_t next_id = 0;
  std::optional<Clock::time_point> napping_since;  // the latest
  bool naps_for_gpus_alone = true;
  std::vector<Watch::Armed> on_gpus;
  std::vector<std::unique_ptr<Watch>> due;
  std::vector<std::string> overdue;
};

Poller& Poller::of(const EventCore& event) { return event.session().service<Poller>(); }

Poller::Poller(Session& session)
    : session_(session),
      futex_index_(static_cast<std::uint32_t>(session.client_id() % proto::kPollerFutexes)),
      futex_(session.table().futexes()[futex_index_]) {}

Poller::~Poller() = default;

// Whoever waits for the mutex holds the turnstile, so the thread cannot take it again ahead of a caller.
std::unique_lock<std::mutex> Poller::lock_in_turn() {
  const std::lock_guard turn(turnstile_);
  return std::unique_lock(mutex_);
}

// The caller listens for itself, which spares the thread a wake-up. That is safe under the mutex: the thread
// reads the futex before it takes the mutex, so it either sees this watch or sleeps on a count that is older.
std::shared_ptr<void> Poller::watch(std::shared_ptr<Condition> condition, std::function<void()> callback,
                                    Logging logging) {
  const std::uint64_t id = ++last_id_;
  std::shared_ptr<void> subscription(
      this, [id, generation = ForkGeneration(), session = session_.shared_from_this()](Poller* poller) {
        if (!generation.is_inherited()) poller->forget(id);
      });
  auto fresh = std::make_unique<Watch>();
  fresh->id = id;
  fresh->subscription = subscription;
  fresh->condition = std::move(condition);
  fresh->callback = std::move(callback);
  fresh->started = Clock::now();
  fresh->logs = logging == Logging::when_overdue;

  std::optional<TraceDeferral> deferral(std::in_place);  // a condition may close an event
  auto lock = lock_in_turn();
  if (is_ready(*fresh, fresh->started)) {
    lock.unlock();
    deferral.reset();
    fresh->call_unless_dropped();
    return nullptr;
  }
  if (!running_)
    start_background_thread("cuev-poll", [this, session = session_.shared_from_this()] { run(); });
  running_ = true;
  last_used_ = fresh->started;
  const bool needs_naps = fresh->napping_since.has_value();
  watches_.emplace(id, std::move(fresh));
  lock.unlock();
  if (needs_naps) proto::wake_poller(futex_);
  return subscription;
}

void Poller::forget(std::uint64_t id) noexcept {
  auto lock = lock_in_turn();
  const auto node = watches_.extract(id);
  lock.unlock();  // the callback's destructor is the user's code
}

// If it is not, this leaves it listening. The condition is asked once more after that, to close the race.
bool Poller::is_ready(Watch& watch, Clock::time_point now) {
  const auto napped_since = std::exchange(watch.napping_since, std::nullopt);
  watch.armed.reset();
  std::optional<WaitDependency> dependency = watch.condition->dependency(false);
  bool is_new = false;
  if (dependency && dependency->event) {
    is_new = !watch.report || watch.report->dependency() != *dependency;
    if (is_new) watch.report.emplace(*dependency, "poll", true);
    if (dependency->is_announced && watch.report->is_kept()) {
      const proto::EventState& state = dependency->event->state();
      watch.armed = {state, state.listen(futex_index_), dependency->target.ticket};
      if (is_new) last_listener_[dependency->event->ref().slot] = watch.id;
      dependency = watch.condition->dependency(false);
      if (dependency != watch.report->dependency()) watch.armed.reset();
    }
  }
  if (!dependency) {
    watch.report.reset();
    return true;
  }
  if (watch.report) watch.report->show(watch.started);
  if (!watch.armed || watch.armed->state.issued() >= watch.armed->ticket)
    watch.napping_since = is_new ? now : napped_since.value_or(now);
  return false;
}

// Looking at a thousand others first would double the time that it takes to wake this one.
std::unique_ptr<Poller::Watch> Poller::take_likeliest_if_ready() {
  const TraceDeferral deferral;
  const auto lock = lock_in_turn();
  const auto listener = last_listener_.find(futex_.last_slot.load(std::memory_order_relaxed));
  const auto entry = listener != last_listener_.end() ? watches_.find(listener->second) : watches_.end();
  if (entry == watches_.end() || entry->second->is_unchanged(futex_index_) ||
      !is_ready(*entry->second, Clock::now()))
    return nullptr;
  return std::move(watches_.extract(entry).mapped());
}

bool Poller::keeps_running(Clock::time_point now) {
  const auto lock = lock_in_turn();
  return running_ = !watches_.empty() || now - last_used_ < kThoroughEvery;
}

// Returns whether more are left.
bool Poller::look_at_some(Round& round) {
  const TraceDeferral deferral;
  const auto lock = lock_in_turn();
  auto entry = watches_.lower_bound(round.next_id);
  for (int looks = 0; looks < kLooksAtOnce && entry != watches_.end(); ++looks) {
    round.next_id = entry->first + 1;
    Watch& watch = *entry->second;
    if ((round.thorough || !watch.is_unchanged(futex_index_)) && is_ready(watch, round.now)) {
      round.due.push_back(std::move(entry->second));
      entry = watches_.erase(entry);
      continue;
    }
    if (watch.napping_since) {
      round.napping_since = std::max(round.napping_since, watch.napping_since);
      round.naps_for_gpus_alone = round.naps_for_gpus_alone && watch.armed;
      if (watch.armed) round.on_gpus.push_back(*watch.armed);
    }
    if (round.thorough && watch.logs && watch.report && is_overdue(round.now - watch.started)) {
      watch.logs = false;
      round.overdue.push_back(
          explain_wait(*watch.report->dependency().event, watch.report->dependency().target));
    }
    ++entry;
  }
  return entry != watches_.end();
}

// A wake-up that comes meanwhile is served early, and still starts another round.
void Poller::look_at_all(Round& round) {
  for (bool more = true; more;) {
    more = look_at_some(round);
    for (const auto& watch : round.due) watch->call_unless_dropped();
    round.due.clear();
    const std::uint32_t wakes = futex_.wakes;
    if (!more || std::exchange(round.wakes, wakes) == wakes) continue;
    if (const auto watch = take_likeliest_if_ready()) watch->call_unless_dropped();
  }
}

// Caches are cold after a nap, and a list of words then takes a fraction of the time that the watches do.
void Poller::rest(const Round& round, std::uint32_t wakes, Clock::time_point until) const {
  for (auto now = round.now; now < until; now = Clock::now()) {
    if (!round.napping_since) return proto::sleep_on(futex_.wakes, wakes, until - now);
    proto::sleep_on(futex_.wakes, wakes,
                    std::clamp((now - *round.napping_since) / 8, kShortestPollerNap, kLongestPollerNap));
    if (futex_.wakes != wakes || !round.naps_for_gpus_alone ||
        std::ranges::any_of(round.on_gpus, &Watch::Armed::may_have_completed)) {
      return;
    }
  }
}

void Poller::run() {
  for (auto next_thorough = Clock::now() + kThoroughEvery;;) {
    const std::uint32_t wakes = futex_.wakes;
    if (const auto watch = take_likeliest_if_ready()) watch->call_unless_dropped();
    Round round;
    round.wakes = wakes;
    round.thorough = round.now >= next_thorough;
    if (round.thorough) next_thorough = round.now + kThoroughEvery;
    if (!keeps_running(round.now)) return;
    look_at_all(round);
    for (const std::string& awaited : round.overdue) warn_of_long_wait(awaited);
    rest(round, wakes, next_thorough);
  }
}

}  // namespace cuev::detail
