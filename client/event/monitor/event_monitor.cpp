#include "client/event/monitor/event_monitor.hpp"

#include <algorithm>
#include <thread>

#include "client/connection/session_list.hpp"
#include "client/event/core/event_errors.hpp"
#include "client/event/monitor/context_loss_monitor.hpp"

namespace cuev::detail {

void EventMonitor::add(std::shared_ptr<EventCore> event) {
  const std::lock_guard lock(mutex_);
  if (event->holder_index() != EventCore::kNoHolder && session_.lost())
    throw DaemonLost("the daemon has gone; try again to reach a new one");
  events_.insert(std::move(event));
}

void EventMonitor::close(const std::shared_ptr<EventCore>& event) {
  const std::lock_guard lock(mutex_);
  if (!finish_if_retired(event)) {
    session_.send_close(event->id(), true);
    closing_.push_back(event);
    last_close_ = support::Clock::now();
    session_.wake_thread();
  } else if (session_.lost()) {
    session_.wake_thread();
  }
}

bool EventMonitor::finish_if_retired(const std::shared_ptr<EventCore>& event) {
  if (!event->release_if_retired()) return false;
  event->holder().left = 1;
  session_.send_close(event->id(), false);
  events_.erase(event);
  return true;
}

void EventMonitor::subscribe(std::shared_ptr<EventCore> event, std::weak_ptr<BreakCallback> callback) {
  const std::lock_guard lock(mutex_);
  subscribers_.push_back({std::move(event), std::move(callback)});
  session_.wake_thread();
}

void EventMonitor::for_each(const std::function<void(EventCore&)>& visit) {
  const std::lock_guard lock(mutex_);
  for (const auto& event : events_) visit(*event);
}

// A GPU write wakes nobody, so closes and subscriptions are polled.
std::optional<std::chrono::milliseconds> EventMonitor::longest_sleep() {
  using std::chrono::milliseconds;
  constexpr milliseconds longest{20};
  const std::lock_guard lock(mutex_);
  if (!closing_.empty())
    return std::clamp(std::chrono::ceil<milliseconds>((support::Clock::now() - last_close_) / 8),
                      milliseconds(1), longest);
  return !subscribers_.empty() || peers_ ? std::optional(longest) : std::nullopt;
}

std::unordered_set<std::uint32_t> EventMonitor::on_hang_up() {
  std::unordered_set<std::uint32_t> in_use;
  const std::lock_guard lock(mutex_);
  for (const auto& event : events_) {
    event->wake_callers();
    in_use.insert(event->holder_index());
  }
  peers_.emplace(session_);
  return in_use;
}

bool EventMonitor::run_once() {
  notify_subscribers();
  const std::lock_guard lock(mutex_);
  if (peers_) peers_->watch(events_);
  std::erase_if(closing_, [&](const auto& event) { return finish_if_retired(event); });
  if (!peers_ || !events_.empty()) return true;
  subscribers_.clear();
  return false;
}

void EventMonitor::notify_subscribers() {
  std::vector<std::pair<std::weak_ptr<BreakCallback>, EventEnded>> due;
  {
    const std::lock_guard lock(mutex_);
    std::erase_if(subscribers_, [&](const Subscriber& subscriber) {
      if (subscriber.callback.expired() || subscriber.event->closed()) return true;
      const proto::Progress progress = subscriber.event->state().observe();
      if (progress.health != proto::Health::broken) return false;
      due.emplace_back(subscriber.callback, broken_error(*subscriber.event, progress.completed + 1));
      return true;
    });
  }
  for (const auto& [subscribed, error] : due) {
    if (const auto callback = subscribed.lock()) (*callback)(error);
  }
}

// Lost contexts are looked for until the end of the wait, since a record in one would never complete.
void EventMonitor::prepare_for_exit(support::Deadline deadline) {
  const auto is_pending = [](const auto& event) {
    return event->threads_at_exit_gate() != 0 || event->state().is_owned_by(event->holder_index()) ||
           event->has_pending_record();
  };
  std::unique_lock lock(mutex_);
  while (std::ranges::any_of(events_, is_pending) && !deadline.passed()) {
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    lock.lock();
  }
  for (const auto& event : events_) event->holder().leaving = 1;
  lock.unlock();
  session_.service<ContextLossMonitor>().stop(support::Deadline(std::chrono::seconds(1)));
}

void for_each_open_event(const std::function<void(EventCore&)>& visit) {
  for (const auto& session : SessionList::get().all()) session->service<EventMonitor>().for_each(visit);
}

void report_process_failure(std::string_view cause) {
  for_each_open_event([&](EventCore& event) {
    if (!event.closed()) event.mark_failed(cause);
  });
}

}  // namespace cuev::detail
