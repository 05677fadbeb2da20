#include "client/process/deferred_deleter.hpp"

#include <algorithm>

#include "client/base/background_thread.hpp"

namespace cuev::detail {

void DeferredDeleter::dispose(std::shared_ptr<void> garbage, std::uint64_t awaited) {
  if (!garbage) return;
  const std::lock_guard lock(mutex_);
  Queue& queue = queues_[awaited];
  queue.garbage.push_back(std::move(garbage));
  if (queue.running || stopped_) return;
  try {
    start_background_thread("cuev-deleter", [this, &queue] { run(queue); });
    queue.running = true;
  } catch (const LimitExceeded&) {
    return;  // no thread to be had now; the next piece tries again
  }
}

void DeferredDeleter::run(Queue& queue) {
  std::unique_lock lock(mutex_);
  while (!queue.garbage.empty() && !stopped_) {
    auto next = std::move(queue.garbage.front());
    queue.garbage.pop_front();
    lock.unlock();
    next.reset();
    lock.lock();
  }
  queue.running = false;
  finished_.notify_all();
}

void DeferredDeleter::stop(support::Deadline deadline) {
  std::unique_lock lock(mutex_);
  stopped_ = true;
  finished_.wait_for(lock, deadline.left(), [&] {
    return std::ranges::none_of(queues_, [](const auto& entry) { return entry.second.running; });
  });
}

}  // namespace cuev::detail
