#include "client/janitor.hpp"

#include "client/thread.hpp"

namespace cuev::detail {

void Janitor::dispose(std::shared_ptr<void> garbage) {
  if (!garbage) return;
  const std::lock_guard lock(mutex_);
  garbage_.push_back(std::move(garbage));
  if (running_ || stopped_) return;
  try {
    start_background_thread("cuev-janitor", [this] { run(); });
    running_ = true;
  } catch (const LimitExceeded&) {
    return;  // no thread to be had now; the next piece tries again
  }
}

void Janitor::run() {
  std::unique_lock lock(mutex_);
  while (!garbage_.empty() && !stopped_) {
    auto next = std::move(garbage_.front());
    garbage_.pop_front();
    lock.unlock();
    next.reset();
    lock.lock();
  }
  running_ = false;
  finished_.notify_all();
}

void Janitor::stop(support::Deadline deadline) {
  std::unique_lock lock(mutex_);
  stopped_ = true;
  finished_.wait_for(lock, deadline.left(), [&] { return !running_; });
}

}  // namespace cuev::detail
