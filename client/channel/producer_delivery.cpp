// How a producer waits for its consumers to join, and to receive.

#include "client/base/warnings.hpp"
#include "client/channel/producer_state.hpp"
#include "client/channel/wait_step.hpp"
#include "client/event/core/wait_report.hpp"
#include "client/wait/backoff.hpp"
#include "support/format.hpp"

namespace cuev::detail {

namespace {

// A process that waited for the name may only want to look, or may have died.
constexpr std::chrono::seconds kEarlyOpenersTimeout{3};

}  // namespace

std::size_t ProducerState::count_consumers() const {
  if (closed_consumers_ == 0) return consumers_.members.size();
  return static_cast<std::size_t>(std::ranges::count_if(
      consumers_.members, [&](const auto& consumer) { return !has_closed(*consumer); }));
}

void ProducerState::throw_none_left() const {
  if (consumers_.members.empty()) consumers_.throw_none_left(*channel_);
  throw Closed(support::format("{} has no consumer left: the last closed; stop, or call wait_for_consumers",
                               channel_->describe()));
}

// Each enters its entry before it counts as arrived.
bool ProducerState::awaits_early_consumers() {
  if (early_openers_ == 0) return false;
  if (channel_->ring().header().arrived < early_openers_ &&
      support::Clock::now() - joined_at_ < kEarlyOpenersTimeout) {
    return true;
  }
  if (are_consumers_stale()) return true;
  early_openers_ = 0;
  return false;
}

void ProducerState::wait_for_consumers(std::size_t count, Timeout timeout) {
  if (count > proto::kMaxConsumers) {
    throw InvalidArgument(support::format("{} can have {} consumers, not {}", channel_->describe(),
                                          proto::kMaxConsumers, count));
  }
  const WaitDependency dependency{ready_->shared_from_this(), {count, proto::Subject::consumers}};
  std::optional<ExternalWait> report;
  for (Backoff backoff(timeout, WaitPolicy::sleep);; wait_one_step(*ready_, dependency, backoff, report)) {
    const bool in_time = backoff.advance();
    const bool nobody_can_join = ready_->has_lost_daemon();
    Lock lock = lock_up_to_date(timeout);
    const std::size_t present = count_consumers();
    lock.unlock();
    if (present >= count) return;
    if (nobody_can_join) channel_->throw_daemon_lost("a consumer");
    if (!in_time) {
      throw TimeoutError(support::format(
          "timed out after {:g} s with {} of {} consumers on {}; check the others, or allow longer",
          support::seconds(backoff.timeout()), present, count, channel_->describe()));
    }
  }
}

// A consumer that joins beside another leaves the older messages to that one, which may then go without them.
void ProducerState::look_for_a_gap() {
  std::uint64_t consumer_set = 0;
  std::uint64_t first = UINT64_MAX;
  for (const auto& consumer : consumers_.members) {
    if (has_closed(*consumer)) continue;
    consumer_set |= proto::bit_of(consumer->index);
    first = std::min(first, consumer->first);
  }
  if (consumer_set == 0 || first <= gapless_until_) return;
  const std::uint64_t from = std::max(gapless_until_, channel_->ring().furthest_received(consumer_set) + 1);
  gapless_until_ = first;
  if (from >= first) return;
  gap_ = support::format(
      "nobody gets messages {} to {} of {}, since their consumer left after the next had joined; let one go "
      "before starting the next",
      from, first - 1, channel_->describe());
  warn(gap_);
}

// A receive wakes nobody, so none of these dependencies is announced.
ProducerState::Obstacle ProducerState::find_undelivered() {
  const proto::Ring& ring = channel_->ring();
  if (std::ranges::any_of(acquired_, [&](std::uint32_t index) { return entries_[index].is_deferred; }))
    return own_obstacle("a message is behind a slot that the producer still holds");
  if (sent_ == 0) return {};
  if (!loans_) look_for_a_gap();
  if (!gap_.empty()) throw Closed(std::exchange(gap_, {}));
  if (ready_->completed() < sent_) return own_obstacle("a stream of the producer is still writing");
  for (const auto& consumer : consumers_.members) {
    const bool is_for_it = !has_closed(*consumer) && (loans_ || consumer->first <= sent_);
    if (is_for_it && ring.cursor(consumer->index).received < sent_) {
      return {"a consumer has not received them all",
              {consumer->done->shared_from_this(), {consumer->done->issued() + 1}}};
    }
  }
  const WaitDependency newcomer{ready_->shared_from_this(),
                                {count_consumers() + 1, proto::Subject::consumers}};
  if (consumers_.joins == 0) return {"no consumer has joined", newcomer};
  if (awaits_early_consumers())
    return {"a process that was waiting for the channel has yet to join it", newcomer};
  const std::uint64_t received = ring.furthest_received();
  if (received >= sent_) return {};
  if (have_all_left()) throw_none_left();
  return {};  // they were in a gap that has been reported
}

void ProducerState::wait_for_delivery(Timeout timeout) {
  std::optional<ExternalWait> report;
  for (Backoff backoff(timeout, WaitPolicy::sleep);;) {
    const bool in_time = backoff.advance();
    const bool nobody_can_join = ready_->has_lost_daemon();
    Lock lock = lock_up_to_date(timeout);
    const Obstacle obstacle = find_undelivered();
    if (obstacle.reason == nullptr) return;
    if (consumers_.joins == 0 && nobody_can_join) channel_->throw_daemon_lost("a consumer");
    lock.unlock();
    if (!in_time) {
      throw TimeoutError(
          support::format("timed out after {:g} s waiting for the messages of {} to be delivered: {}; check "
                          "that, or allow longer",
                          support::seconds(backoff.timeout()), channel_->describe(), obstacle.reason));
    }
    wait_one_step(*ready_, obstacle.dependency, backoff, report);
  }
}

}  // namespace cuev::detail
