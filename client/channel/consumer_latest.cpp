// How a consumer receives from a `latest` channel. It gets only complete messages, so no stream ever waits.

#include "client/channel/consumer_state.hpp"
#include "client/channel/latest_slots.hpp"
#include "client/channel/retry_limit.hpp"
#include "client/channel/wait_step.hpp"
#include "client/event/core/wait_report.hpp"
#include "client/event/stream_scope.hpp"
#include "client/wait/backoff.hpp"
#include "support/format.hpp"

namespace cuev::detail {

using Result = SlotClaimer::Attempt::Result;

std::optional<Message> ConsumerState::take_newest(StreamOrHost stream, Timeout timeout,
                                                  WaitDependency& dependency) {
  channel_->require_ours("consumer");
  std::uint64_t missed = 0;
  RetryLimit retries(timeout);
  for (std::unique_lock lock(mutex_);;) {
    require_usable();
    if (!stream.is_host()) check_stream(*ready_, stream.stream().get());
    const auto [newest, health] = ready_->observe();
    if (newest < next_) {
      if (health != proto::Health::open) channel_->throw_ended(*ready_, next_, health);
      dependency = {ready_->shared_from_this(), {next_}, true};
      return std::nullopt;
    }
    // Only a newer message takes one away.
    if (newest == missed && !proto::Loans(channel_->ring()).find(newest) && ready_->completed() == newest)
      throw_damaged(newest);

    SlotClaimer::Attempt attempt = claimer_->borrow(newest, held_ > 0);
    switch (attempt.result) {
      case Result::lent:
        try {
          return hand_out(stream, attempt.ticket, attempt.slot);
        } catch (...) {
          claimer_->give_back(attempt.slot, 0);
          throw;
        }
      case Result::overtaken:
        missed = newest;
        retries.next(lock, *channel_);
        break;
      case Result::stale_consumers:
        claimer_->consumers().refresh(lock, *channel_, *ready_, retries.next(lock, *channel_));
        break;
      case Result::must_wait:
        dependency = std::move(attempt.dependency);
        return std::nullopt;
      case Result::would_hang:
        throw LimitExceeded(support::format(
            "the consumers of {} hold all the {} message(s) that its {} slots allow, and this "
            "one is among them; release before receiving, or create the channel with more slots",
            channel_->describe(), proto::Loans(channel_->ring()).most_lent(), entries_.size()));
    }
  }
}

Message ConsumerState::receive_newest(StreamOrHost stream, Timeout timeout) {
  Backoff backoff(timeout, WaitPolicy::sleep);
  std::optional<ExternalWait> report;
  for (bool in_time = true;; in_time = backoff.advance()) {
    WaitDependency dependency;
    if (auto message = take_newest(stream, timeout, dependency)) return std::move(*message);
    if (!in_time) {
      throw TimeoutError(support::format(
          "timed out after {:g} s waiting for a new message of {}: {}", support::seconds(backoff.timeout()),
          channel_->describe(),
          dependency.is_announced ? "none has completed; check the producer, or allow longer"
                                  : "consumers hold as many older ones as its slots allow; check them, or "
                                    "create the channel with more slots"));
    }
    wait_one_step(*ready_, dependency, backoff, report);
  }
}

std::optional<Message> ConsumerState::try_receive_newest(StreamOrHost stream) {
  WaitDependency dependency;
  try {
    return take_newest(stream, std::chrono::seconds(0), dependency);
  } catch (const TimeoutError&) {
    return std::nullopt;  // the daemon has not opened another consumer's event
  }
}

std::optional<WaitDependency> ConsumerState::dependency_for_newest() {
  if (!ready_->has_answer_for(next_)) return WaitDependency{ready_->shared_from_this(), {next_}, true};
  const std::uint64_t newest = ready_->state().observe().completed;
  if (newest < next_ || ready_->is_cut_off()) return std::nullopt;
  SlotClaimer::Attempt attempt = claimer_->predict(newest, held_ > 0);
  return attempt.result == Result::must_wait ? std::optional(std::move(attempt.dependency)) : std::nullopt;
}

}  // namespace cuev::detail
