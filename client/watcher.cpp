#include "client/watcher.hpp"

#include <poll.h>
#include <sys/eventfd.h>

#include <array>
#include <thread>

#include "client/callback.hpp"
#include "client/event_hold.hpp"
#include "support/standard_fds.hpp"
#include "support/system_error.hpp"

namespace cuev::detail {
namespace {

using namespace std::chrono_literals;
using support::Clock;

constexpr auto kLongestPause = 20ms;

}  // namespace

Watcher::Watcher(Session& session) : session_(session) {
  const support::StandardFdsFilled filled;
  wake_.reset(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!wake_) support::throw_errno("create an eventfd");
}

void Watcher::wake() const { ::eventfd_write(wake_.get(), 1); }

void Watcher::add(std::shared_ptr<EventHold> hold, bool has_seat) {
  const std::lock_guard lock(mutex_);
  if (has_seat && session_.lost()) throw DaemonLost("the daemon has gone; try again to reach a new one");
  holds_.insert(std::move(hold));
}

void Watcher::close(const std::shared_ptr<EventHold>& hold) {
  const std::lock_guard lock(mutex_);
  if (!finish_if_retired(hold)) {
    session_.send_close(hold->id(), true);
    closing_.push_back(hold);
    last_close_ = Clock::now();
    wake();
  } else if (session_.lost()) {
    wake();
  }
}

bool Watcher::finish_if_retired(const std::shared_ptr<EventHold>& hold) {
  if (!hold->retired()) return false;
  hold->release_gpu_resources();
  hold->mark_left();
  session_.send_close(hold->id(), false);
  holds_.erase(hold);
  return true;
}

void Watcher::subscribe(std::shared_ptr<EventHold> hold, std::weak_ptr<BrokenCallback> callback) {
  const std::lock_guard lock(mutex_);
  subscribers_.push_back({std::move(hold), std::move(callback)});
  wake();
}

void Watcher::prepare_for_exit(support::Deadline deadline) {
  const auto pending = [](const auto& hold) {
    return hold->is_inside_record() || hold->has_pending_record();
  };
  std::unique_lock lock(mutex_);
  while (std::any_of(holds_.begin(), holds_.end(), pending) && !deadline.passed()) {
    lock.unlock();
    std::this_thread::sleep_for(1ms);
    lock.lock();
  }
  for (const auto& hold : holds_) hold->mark_leaving();
}

// The daemon went before its answer, or a cancel, arrived.
void Watcher::give_up_unanswered_seats() const {
  std::unordered_set<std::uint32_t> held;
  for (const auto& hold : holds_) held.insert(hold->holder());
  for (std::uint32_t index = 0; index < session_.table().holders_used(); ++index) {
    proto::HolderEntry& holder = session_.table().holder(index);
    if (holder.client != session_.client_id() || holder.left != 0 || held.contains(index)) continue;
    holder.recorder = 0;
    holder.left = 1;
  }
}

void Watcher::for_each(const std::function<void(EventHold&)>& visit) {
  const std::lock_guard lock(mutex_);
  for (const auto& hold : holds_) visit(*hold);
}

void Watcher::run() {
  for (;;) {
    const bool hung_up = wait_for_work();
    notify_subscribers();
    const std::lock_guard lock(mutex_);
    if (hung_up) {
      session_.mark_lost();
      for (const auto& hold : holds_) hold->wake_callers();
      give_up_unanswered_seats();
      guardian_.emplace(session_);
    }
    if (guardian_) guardian_->watch(holds_);
    std::erase_if(closing_, [&](const auto& hold) { return finish_if_retired(hold); });
    if (guardian_ && holds_.empty()) {
      subscribers_.clear();
      return;
    }
  }
}

// A GPU write wakes nobody, so closes and subscriptions are polled. Returns whether the daemon has hung up.
bool Watcher::wait_for_work() {
  int timeout = -1;
  {
    const std::lock_guard lock(mutex_);
    if (!subscribers_.empty() || guardian_) timeout = kLongestPause.count();
    if (!closing_.empty()) {
      const auto pause = std::chrono::ceil<std::chrono::milliseconds>((Clock::now() - last_close_) / 8);
      timeout = static_cast<int>(std::clamp(pause, 1ms, kLongestPause).count());
    }
  }
  Link& link = session_.link();
  const auto events = static_cast<short>(link.flush() ? POLLRDHUP | POLLOUT : POLLRDHUP);
  std::array<pollfd, 2> wanted{{{guardian_ ? -1 : link.fd(), events, 0}, {wake_.get(), POLLIN, 0}}};
  ::poll(wanted.data(), wanted.size(), timeout);
  eventfd_t wakes = 0;
  ::eventfd_read(wake_.get(), &wakes);
  return (wanted[0].revents & ~POLLOUT) != 0;
}

void Watcher::notify_subscribers() {
  std::vector<std::pair<std::weak_ptr<BrokenCallback>, EventEnded>> due;
  {
    const std::lock_guard lock(mutex_);
    std::erase_if(subscribers_, [&](const Subscriber& subscriber) {
      if (subscriber.callback.expired() || subscriber.hold->closed()) return true;
      const auto error = subscriber.hold->broken_error();
      if (error) due.emplace_back(subscriber.callback, *error);
      return error.has_value();
    });
  }
  for (const auto& entry : due) {
    const auto callback = entry.first.lock();
    if (!callback) continue;
    const auto call = [&] { call_contained("an on_broken", *callback, entry.second); };
    if (callback->target<binding::Forwarder>() != nullptr) {
      call();
    } else {
      Process::get().wait_monitor().tell_by(call, entry.second);
    }
  }
}

}  // namespace cuev::detail
