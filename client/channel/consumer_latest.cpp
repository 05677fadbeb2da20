// How a consumer receives from a `latest` channel. It gets only complete messages, so no stream ever waits.
#include <fmt/format.h>
#include "client/channel/consumer_state.hpp"
#include "client/channel/retry_limit.hpp"
#include "client/channel/wait_out.hpp"

namespace cuev::detail {

using Result = Borrower::Attempt::Result;

std::optional<Message> ConsumerState::take_newest(StreamOrHost stream, Timeout timeout, Need& need) {
  channel_->require_ours("consumer");
  std::uint64_t missed = 0;
  RetryLimit retries(timeout);
  for (std::unique_lock lock(mutex_);;) {
    require_usable();
    if (!stream.is_host()) ready_->check_stream(stream.stream().get());
    const auto [newest, health] = ready_->observe();
    if (newest < next_) {
      if (health != proto::Health::open) channel_->throw_ended(*ready_, next_, health);
      need = {ready_->shared_from_this(), {next_}, true};
      return std::nullopt;
    }
    // Only a newer message takes one away.
    if (newest == missed && !proto::Loans(channel_->ring()).find(newest) && ready_->completed() == newest)
      throw_damaged(newest);

    Borrower::Attempt attempt = borrower_->borrow(newest, held_ > 0);
    switch (attempt.result) {
      case Result::lent:
        try {
          return hand_out(stream, attempt.ticket, attempt.slot);
        } catch (...) {
          borrower_->give_back(attempt.slot, 0);
          throw;
        }
      case Result::overtaken:
        missed = newest;
        retries.next(lock, *channel_);
        break;
      case Result::stale_roster:
        borrower_->roster().catch_up(lock, *channel_, *ready_, retries.next(lock, *channel_));
        break;
      case Result::must_wait:
        need = std::move(attempt.need);
        return std::nullopt;
      case Result::would_hang:
        throw LimitExceeded(
            fmt::format("the consumers of {} hold all the {} message(s) that its {} slots allow, and this "
                        "one is among them; release before receiving, or create the channel with more slots",
                        channel_->describe(), proto::Loans(channel_->ring()).most_lent(), entries_.size()));
    }
  }
}

Message ConsumerState::receive_newest(StreamOrHost stream, Timeout timeout) {
  Pacer pacer(timeout, WaitPolicy::sleep);
  std::optional<EventHold::Vigil> vigil;
  for (bool in_time = true;; in_time = pacer.advance()) {
    Need need;
    if (auto message = take_newest(stream, timeout, need)) return std::move(*message);
    if (!in_time) {
      throw TimeoutError(fmt::format(
          "timed out after {:g} s waiting for a new message of {}: {}", support::seconds(pacer.timeout()),
          channel_->describe(),
          need.is_announced ? "none has completed; check the producer, or allow longer"
                            : "consumers hold as many older ones as its slots allow; check them, or "
                              "create the channel with more slots"));
    }
    wait_out(*ready_, need, pacer, vigil);
  }
}

std::optional<Message> ConsumerState::try_receive_newest(StreamOrHost stream) {
  Need need;
  try {
    return take_newest(stream, std::chrono::seconds(0), need);
  } catch (const TimeoutError&) {
    return std::nullopt;  // the daemon has not opened another consumer's event
  }
}

std::optional<Need> ConsumerState::need_for_newest() {
  if (!ready_->has_answer_for(next_)) return Need{ready_->shared_from_this(), {next_}, true};
  const std::uint64_t newest = ready_->state().observe().completed;
  if (newest < next_ || (ready_->is_ipc() && ready_->has_lost_daemon())) return std::nullopt;
  Borrower::Attempt attempt = borrower_->foresee(newest, held_ > 0);
  return attempt.result == Result::must_wait ? std::optional(std::move(attempt.need)) : std::nullopt;
}

}  // namespace cuev::detail
