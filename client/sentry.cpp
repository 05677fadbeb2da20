#include "client/sentry.hpp"

#include "client/event_hold.hpp"
#include "client/thread.hpp"

namespace cuev::detail {
namespace {

constexpr std::chrono::milliseconds kInterval{100};

}  // namespace

Sentry::Trail& Sentry::follow(EventHold& hold, ContextView& view) {
  const std::lock_guard lock(mutex_);
  if (!running_)
    start_background_thread("cuev-sentry", [this, session = session_.shared_from_this()] { run(); });
  running_ = true;
  return uses_[&hold][&view].last_ticket;
}

void Sentry::forget(EventHold& hold) {
  const std::lock_guard lock(mutex_);
  uses_.erase(&hold);
}

void Sentry::stop(support::Deadline deadline) {
  stopped_ = true;
  const std::unique_lock last_call_ended(asking_, std::chrono::system_clock::now() + deadline.left());
}

void Sentry::run() {
  for (;;) {
    std::this_thread::sleep_for(kInterval);
    for (ContextView* view : suspects()) {
      const std::lock_guard lock(asking_);
      if (stopped_) return;
      const driver::Fate fate = view->examine();
      if (fate != driver::Fate::alive) report_loss(*view, fate == driver::Fate::faulted);
    }
    const std::lock_guard lock(mutex_);
    running_ = !uses_.empty();
    if (!running_) return;
  }
}

// The contexts behind an event that has stood still for a whole interval, with somebody waiting for it.
std::set<ContextView*> Sentry::suspects() {
  std::set<ContextView*> views;
  const std::lock_guard lock(mutex_);
  for (auto& [hold, uses] : uses_) {
    const std::uint64_t completed = hold->state().observe().completed;
    const bool awaited = hold->state().may_have_sleeper() || hold->closed();
    for (auto& [view, use] : uses) {
      const bool stalled = std::exchange(use.completed_before, completed) == completed;
      // A loss may have been reported just before the record's ticket was noted.
      const bool pending = use.last_ticket > completed && !(view->is_lost() && hold->state().broken());
      if (stalled && (pending || (awaited && !view->is_lost()))) views.insert(view);
    }
  }
  return views;
}

// A reset with nothing pending costs an event nothing, but after a fault its recorder can record no more.
void Sentry::report_loss(const ContextView& view, bool faulted) {
  const std::lock_guard lock(mutex_);
  for (const auto& [hold, uses] : uses_) {
    const auto use = uses.find(&view);
    if (use == uses.end() || use->second.last_ticket == 0) continue;
    const bool pending = use->second.last_ticket > hold->state().observe().completed;
    if (!pending && (!faulted || hold->closed())) continue;
    hold->break_for(proto::BreakReason::lost_context);
    const auto is_lost = [](const auto& other) { return other.first->is_lost(); };
    if (std::all_of(uses.begin(), uses.end(), is_lost)) hold->disclaim_late_writes();
  }
}

}  // namespace cuev::detail
