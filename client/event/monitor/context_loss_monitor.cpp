#include "client/event/monitor/context_loss_monitor.hpp"

#include "client/base/background_thread.hpp"
#include "client/event/core/context_mapping.hpp"
#include "client/event/core/event_core.hpp"

namespace cuev::detail {
namespace {

constexpr std::chrono::milliseconds kContextCheckInterval{100};

}  // namespace

ContextLossMonitor::LastTicket& ContextLossMonitor::follow(EventCore& event, ContextMapping& mapping) {
  const std::lock_guard lock(mutex_);
  if (!running_)
    start_background_thread("cuev-contexts", [this, session = session_.shared_from_this()] { run(); });
  running_ = true;
  return uses_[&event][&mapping].last_ticket;
}

void ContextLossMonitor::forget(EventCore& event) {
  const std::lock_guard lock(mutex_);
  uses_.erase(&event);
}

void ContextLossMonitor::stop(support::Deadline deadline) {
  stopped_ = true;
  const std::unique_lock last_call_ended(asking_, std::chrono::system_clock::now() + deadline.left());
}

void ContextLossMonitor::run() {
  for (;;) {
    std::this_thread::sleep_for(kContextCheckInterval);
    for (ContextMapping* mapping : suspects()) {
      const std::lock_guard lock(asking_);
      if (stopped_) return;
      const driver::Fate fate = mapping->examine();
      if (fate != driver::Fate::alive) report_loss(*mapping, fate == driver::Fate::faulted);
    }
    const std::lock_guard lock(mutex_);
    running_ = !uses_.empty();
    if (!running_) return;
  }
}

// The contexts behind an event that has stood still for a whole interval, with somebody waiting for it.
std::set<ContextMapping*> ContextLossMonitor::suspects() {
  std::set<ContextMapping*> mappings;
  const std::lock_guard lock(mutex_);
  for (auto& [event, uses] : uses_) {
    const std::uint64_t completed = event->state().observe().completed;
    const bool awaited = event->state().may_have_sleeper() || event->closed();
    for (auto& [mapping, use] : uses) {
      const bool stalled = std::exchange(use.completed_before, completed) == completed;
      // A loss may have been reported just before the record's ticket was noted.
      const bool pending = use.last_ticket > completed && !(mapping->is_lost() && event->state().broken());
      if (stalled && (pending || (awaited && !mapping->is_lost()))) mappings.insert(mapping);
    }
  }
  return mappings;
}

// A reset with nothing pending costs an event nothing, but after a fault its recorder can record no more.
void ContextLossMonitor::report_loss(const ContextMapping& mapping, bool faulted) {
  const std::lock_guard lock(mutex_);
  for (const auto& [event, uses] : uses_) {
    const auto use = uses.find(&mapping);
    if (use == uses.end() || use->second.last_ticket == 0) continue;
    const bool pending = use->second.last_ticket > event->state().observe().completed;
    if (!pending && (!faulted || event->closed())) continue;
    event->break_for(proto::BreakReason::lost_context);
    const auto is_lost = [](const auto& other) { return other.first->is_lost(); };
    if (std::all_of(uses.begin(), uses.end(), is_lost)) event->disclaim_late_writes();
  }
}

}  // namespace cuev::detail
