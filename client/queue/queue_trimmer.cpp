#include "client/queue/queue_trimmer.hpp"

#include "client/base/background_thread.hpp"

namespace cuev::detail {
namespace {

constexpr std::chrono::milliseconds kTrimInterval{500};
constexpr unsigned kRoundsPerLongRound = 4;

}  // namespace

void QueueTrimmer::add(Step step) {
  const std::lock_guard lock(mutex_);
  if (!is_running_) start_background_thread("cuev-queues", [this] { run(); });
  is_running_ = true;
  added_.push_back(std::move(step));
}

void QueueTrimmer::run() {
  std::vector<Step> steps;
  for (unsigned round = 1;; ++round) {
    std::this_thread::sleep_for(kTrimInterval);
    std::erase_if(steps, [&](const Step& step) { return !step(round % kRoundsPerLongRound == 0); });
    const std::lock_guard lock(mutex_);
    std::ranges::move(std::exchange(added_, {}), std::back_inserter(steps));
    is_running_ = !steps.empty();
    if (!is_running_) return;
  }
}

}  // namespace cuev::detail
