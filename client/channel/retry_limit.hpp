#pragma once

#include "client/channel/channel_core.hpp"
#include "client/channel/end_lock.hpp"
#include "client/wait/interrupts.hpp"
#include "support/format.hpp"

namespace cuev::detail {

// Bounds a loop that starts again whenever another end has changed the channel under it.
class RetryLimit {
 public:
  explicit RetryLimit(Timeout timeout) : timeout_(timeout) {}

  // Returns the time left for the next try, or throws. Every call gets a few tries, however short its
  // timeout.
  Timeout next(std::unique_lock<EndLock>& lock, const ChannelCore& channel) {
    if (!deadline_) deadline_.emplace(timeout_.duration());
    if (++tries_ % kTriesPerCheck != 0) return deadline_->left();
    lock.unlock();
    Interrupts::check();
    if (deadline_->passed()) {
      throw TimeoutError(support::format(
          "timed out, because the other ends of {} kept changing it; allow longer", channel.describe()));
    }
    lock.lock();
    return deadline_->left();
  }

 private:
  static constexpr std::uint64_t kTriesPerCheck = 64;

  Timeout timeout_;
  std::optional<support::Deadline> deadline_;
  std::uint64_t tries_ = 0;
};

}  // namespace cuev::detail
