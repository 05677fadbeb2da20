#include "client/channel/producer_state.hpp"

#include "client/base/warnings.hpp"
#include "client/channel/latest_slots.hpp"
#include "client/channel/retry_limit.hpp"
#include "client/channel/wait_step.hpp"
#include "client/connection/open_object.hpp"
#include "client/event/core/event_errors.hpp"
#include "client/event/stream_scope.hpp"
#include "client/wait/backoff.hpp"
#include "support/format.hpp"

namespace cuev::detail {

using namespace std::chrono_literals;

namespace {

constexpr const char* kStillWriting = "a stream of the producer is still writing to it";
constexpr auto kDriverRest = 2ms;

}  // namespace

ProducerState::ProducerState(ChannelUse use)
    : use_(std::move(use)),
      ready_(join()),
      recorder_(*ready_, *channel_->wording()),
      entries_(channel_->ring().shape().slots),
      free_(entries_.size()),
      acquired_(entries_.size()) {
  for (std::uint32_t index = 0; index < entries_.size(); ++index) free_.push_back(index);
  if (channel_->ring().shape().latest) loans_.emplace(channel_->ring());
}

std::shared_ptr<OpenEvent> ProducerState::join() {
  auto joined = channel_->join_as_producer();
  early_openers_ = joined.early_openers;
  channel_->stop_being_early();
  channel_->ring().header().oldest_intact = 1;
  return OpenEvent::make({channel_->connection(), {std::move(joined.ready), joined.id, std::move(joined.fd)}},
                         channel_->wording());
}

void ProducerState::require_open() const {
  if (ready_->closed())
    throw Closed(support::format("the producer of {} is closed; create a new channel", channel_->describe()));
  recorder_.check();
}

ProducerState::Lock ProducerState::lock_up_to_date(Timeout timeout) {
  channel_->require_ours("producer");
  RetryLimit retries(timeout);
  for (Lock lock(mutex_);;) {
    require_open();
    note_departures();  // first, so that whoever joined before they left is counted below
    require_recordable(*ready_);
    if (!are_consumers_stale()) return lock;
    consumers_.refresh(lock, *channel_, *ready_, retries.next(lock, *channel_));
  }
}

void ProducerState::note_departures() {
  consumers_.drop_departed();
  closed_consumers_ = channel_->ring().header().closed;
}

// A consumer that has closed stays in the consumer set only for the messages that it still holds.
bool ProducerState::may_read(const KnownConsumer& consumer, std::uint64_t message) const {
  if (consumer.finished >= message) return false;
  if (!has_closed(consumer)) return true;
  const proto::Cursor& cursor = channel_->ring().cursor(consumer.index);
  return cursor.received >= message && !cursor.is_done_with(message);
}

// It may keep those for good, and must not stop the others.
void ProducerState::pass_over_closed_consumers() {
  const auto is_kept = [&](std::uint32_t index) {
    const std::uint64_t message = entries_[index].ticket;
    return std::ranges::any_of(consumers_.members, [&](const auto& consumer) {
      return has_closed(*consumer) && may_read(*consumer, message) &&
             consumer->done->issued() < consumer->done_ticket(message);
    });
  };
  const auto usable = std::find_if_not(free_.begin(), free_.end(), is_kept);
  if (usable != free_.end()) std::rotate(free_.begin(), usable, usable + 1);
}

// Returns false if a consumer has joined meanwhile, and may have been promised them. To do this seldom, it
// goes as far as every consumer is known to have finished.
bool ProducerState::give_up_messages_to(std::uint64_t message) {
  if (message < oldest_intact_) return true;
  if (consumers_.joins > 1) look_for_a_gap();
  std::uint64_t finished = sent_;
  for (const auto& consumer : consumers_.members) finished = std::min(finished, consumer->finished);
  channel_->ring().header().oldest_intact = oldest_intact_ = std::max(message, finished) + 1;
  return !are_consumers_stale();
}

ProducerState::Obstacle ProducerState::own_obstacle(const char* reason) const {
  return {reason, {ready_->shared_from_this(), {sent_ + 1, proto::Subject::own_slot}}};
}

// Consumers leave it two slots, so only its own messages can be in the way.
ProducerState::Obstacle ProducerState::put_an_unread_slot_first() {
  const std::uint64_t newest = known_complete_ = ready_->completed();
  const auto index = reclaim(*loans_, consumers_, free_, [&](std::uint32_t slot) {
    return entries_[slot].ticket == 0 || entries_[slot].ticket < newest;
  });
  if (!index)
    return own_obstacle(newest < sent_ ? kStillWriting : "the producer itself holds every slot that is left");
  const auto found = std::find(free_.begin(), free_.end(), *index);
  std::rotate(free_.begin(), found, found + 1);
  return {};
}

// All but the writes to a dropped slot, which only the driver knows of.
ProducerState::Obstacle ProducerState::find_obstacle(bool on_host) {
  if (free_.empty()) return own_obstacle("the producer itself holds every slot");
  if (loans_) return put_an_unread_slot_first();
  if (closed_consumers_ != 0) pass_over_closed_consumers();
  const std::uint64_t message = entries_[free_.front()].ticket;
  if (message != 0 && consumers_.joins == 0) {
    return {"no consumer has joined, and the first gets every message",
            {ready_->shared_from_this(), {1, proto::Subject::consumers}}};
  }
  if (message != 0 && awaits_early_consumers()) {
    return {"a process that was waiting for the channel has yet to join it",
            {ready_->shared_from_this(), {count_consumers() + 1, proto::Subject::consumers}}};
  }
  for (const auto& consumer : consumers_.members) {
    if (!may_read(*consumer, message)) continue;
    consumer->finished = consumer->first - 1 + consumer->done->completed();
    if (consumer->finished >= message) continue;
    if (on_host || consumer->done->issued() < consumer->done_ticket(message)) {
      // Another slot may come free first, if another thread or a closed consumer holds it.
      return {"a consumer still has its message",
              {consumer->done->shared_from_this(),
               {consumer->done_ticket(message)},
               acquired_.empty() && closed_consumers_ == 0,
               stage_for(on_host)}};
    }
  }
  // A consumer may have joined after the slot's last message, or released it without reading.
  if (known_complete_ < message) known_complete_ = ready_->completed();
  return on_host && known_complete_ < message ? own_obstacle(kStillWriting) : Obstacle{};
}

std::optional<WaitDependency> ProducerState::dependency(bool on_host, bool may_wait) {
  const Lock lock = mutex_.take(may_wait);
  if (!lock) return WaitDependency{};
  if (ready_->closed() || recorder_.failed()) return std::nullopt;
  note_departures();
  const bool is_alone = consumers_.joins != 0 ? have_all_left() : ready_->has_lost_daemon();
  if ((is_alone && !loans_) || ready_->is_cut_off() || ready_->health() == proto::Health::broken ||
      are_consumers_stale())
    return std::nullopt;
  // Or a caller that tries whenever this says so would spin.
  const bool is_too_soon = on_host && support::Clock::now() - seen_writing_ < kDriverRest;
  Obstacle obstacle = is_too_soon ? own_obstacle(kStillWriting) : find_obstacle(on_host);
  return obstacle.reason != nullptr ? std::optional(std::move(obstacle.dependency)) : std::nullopt;
}

// All of these have been issued. A consumer's death ends its reads, so the stream may simply go on.
void ProducerState::order_after_last_use(const Entry& entry, Stream stream) {
  for (const auto& consumer : consumers_.members) {
    if (!loans_ && may_read(*consumer, entry.ticket))
      consumer->done->stream_waiter().order_after(stream.get(), consumer->done_ticket(entry.ticket));
  }
  if (known_complete_ < entry.ticket) ready_->stream_waiter().order_after(stream.get(), entry.ticket);
  if (entry.point) entry.point->block(stream);
}

std::optional<std::uint32_t> ProducerState::take(StreamOrHost stream, Timeout timeout, Obstacle& obstacle) {
  const bool nobody_can_join = ready_->has_lost_daemon();  // first, so that the consumer set has all who did
  Lock lock = lock_up_to_date(timeout);
  if (!loans_ && consumers_.joins == 0 && nobody_can_join) channel_->throw_daemon_lost("a consumer");
  for (RetryLimit retries(timeout);;) {
    if (!loans_ && have_all_left()) throw_none_left();
    obstacle = find_obstacle(stream.is_host());
    // A newcomer may have borrowed the slot before it was withdrawn, or been promised its message.
    if (loans_ ? !are_consumers_stale()
               : obstacle.reason != nullptr || give_up_messages_to(entries_[free_.front()].ticket)) {
      break;
    }
    const Timeout left = retries.next(lock, *channel_);
    lock.unlock();
    lock = lock_up_to_date(left);
  }
  if (loans_) require_recordable(*ready_);  // a break ends the loans of consumers that still read
  if (obstacle.reason == nullptr && stream.is_host() && entries_[free_.front()].is_being_written()) {
    obstacle = own_obstacle(kStillWriting);
    seen_writing_ = support::Clock::now();
  }
  if (obstacle.reason != nullptr) return std::nullopt;

  const std::uint32_t index = free_.front();
  Entry& entry = entries_[index];
  if (!stream.is_host()) {
    check_stream(*ready_, stream.stream().get());
    order_after_last_use(entry, stream.stream());
  }
  entry.acquired_on = RememberedStream(stream);
  entry.point = nullptr;
  free_.pop_front();
  acquired_.push_back(index);
  ++held_;
  self_block_.note_taken();
  if (!loans_) prefetch_a_later_slot();
  return index;
}

void ProducerState::prefetch_a_later_slot() const {
  if (free_.size() < ChannelCore::kPrefetchDistance) return;
  const std::uint32_t index = free_[ChannelCore::kPrefetchDistance - 1];
  const auto may_read_it = [&](const auto& consumer) { return consumer->finished < entries_[index].ticket; };
  if (std::any_of(consumers_.members.begin(), consumers_.members.end(), may_read_it)) return;
  support::prefetch_to_write(&channel_->ring().message_header(sent_ + 1 + ChannelCore::kPrefetchDistance));
  if (const void* data = channel_->host_data_of(index)) support::prefetch_to_write(data);
}

bool ProducerState::is_blocked_by_itself() {
  if (self_block_.is_pipeline() || channel_->inherited()) return false;
  const Lock lock(mutex_);
  const std::size_t kept_for_readers = loans_ && sent_ > 0 ? 1 : 0;
  return free_.size() <= kept_for_readers && !ready_->closed();
}

void ProducerState::throw_blocked_by_itself() const {
  throw LimitExceeded(support::format(
      "the producer's own unpublished slots block all {} of {}; publish or discard the oldest, "
      "or create the channel with more slots",
      entries_.size(), channel_->describe()));
}

std::uint32_t ProducerState::acquire(StreamOrHost stream, Timeout timeout) {
  Backoff backoff(timeout, WaitPolicy::sleep);
  std::optional<ExternalWait> report;
  for (bool in_time = true;; in_time = backoff.advance()) {
    Obstacle obstacle;
    const std::uint64_t closed = channel_->ring().header().closed;
    if (const auto index = take(stream, timeout, obstacle)) return *index;
    if (!in_time) {
      throw TimeoutError(
          support::format("timed out after {:g} s waiting for a slot of {}: {}; check that, or allow longer",
                          support::seconds(backoff.timeout()), channel_->describe(), obstacle.reason));
    }
    if (SelfBlock::has_waited_too_long(backoff) && is_blocked_by_itself()) throw_blocked_by_itself();
    const Backoff::Until until(backoff, [&] { return channel_->ring().header().closed != closed; });
    wait_one_step(*ready_, obstacle.dependency, backoff, report);
  }
}

std::optional<std::uint32_t> ProducerState::try_acquire(StreamOrHost stream) {
  Obstacle obstacle;
  try {
    if (const auto index = take(stream, 0s, obstacle)) return index;
  } catch (const TimeoutError&) {
    return std::nullopt;  // the daemon has not opened a new consumer's event
  }
  require_daemon_if_ipc(*ready_);
  return std::nullopt;
}

// In a queue the message header is free too. Of its last ticket and the `slots` after it, two have shared a
// slot, and so every consumer has released the earlier of them.
template <class Point>
void ProducerState::send_first(const Point& point, std::size_t bytes, std::span<const std::byte> metadata) {
  const std::uint32_t index = acquired_.front();
  proto::MessageHeader& message_header = channel_->ring().message_header(loans_ ? index : sent_ + 1);
  message_header = {bytes, index, static_cast<std::uint32_t>(metadata.size())};
  std::copy(metadata.begin(), metadata.end(), proto::Ring::metadata(message_header));
  if (loans_) loans_->offer(index, sent_ + 1);
  try {
    recorder_.record(point);
  } catch (...) {
    if (loans_) loans_->withdraw(index);  // another slot may get this ticket
    throw;
  }
  entries_[index].ticket = ++sent_;
  acquired_.pop_front();
  free_.push_back(index);
}

void ProducerState::send_deferred() noexcept {
  recorder_.keeping_failure([&] {
    while (!acquired_.empty() && entries_[acquired_.front()].is_deferred) {
      Entry& entry = entries_[acquired_.front()];
      entry.is_deferred = false;
      send_first(std::exchange(entry.point, nullptr), entry.bytes, entry.metadata);
      ready_->recorder().end_deferral();
    }
  });
}

void ProducerState::publish(std::uint32_t index, StreamOrHost stream, std::size_t bytes,
                            std::span<const std::byte> metadata) {
  channel_->require_ours("producer");
  const proto::RingShape& shape = channel_->ring().shape();
  if (bytes > shape.slot_bytes || metadata.size() > shape.metadata_bytes) {
    throw InvalidArgument(support::format(
        "{} bytes with {} of metadata do not fit {}, which has slot_bytes {} and metadata_bytes "
        "{}; move to a larger channel",
        bytes, metadata.size(), channel_->describe(), shape.slot_bytes, shape.metadata_bytes));
  }
  const Lock lock(mutex_);
  require_open();
  if (acquired_.front() == index) {
    send_first(stream, bytes, metadata);
    note_slot_gone();
    return send_deferred();
  }
  Entry& entry = entries_[index];
  entry.metadata.assign(metadata.begin(), metadata.end());
  entry.point = recorder_.defer(stream);
  ready_->recorder().begin_deferral();
  entry.bytes = bytes;
  entry.is_deferred = true;
  note_slot_gone();
}

void ProducerState::note_slot_gone() {
  self_block_.note_use();
  if (--held_ == 0 && ready_->closed()) use_.memory.reset();
}

void ProducerState::warn_of_dropped_slot() noexcept {
  try {
    if (has_warned_.exchange(true)) return;
    warn(support::format(
        "a slot of {} was filled but never published, so no consumer gets it; call publish, or discard",
        channel_->describe()));
  } catch (const std::exception&) {
    return;  // out of memory
  }
}

void ProducerState::drop(std::uint32_t index) noexcept {
  const Lock lock(mutex_);
  note_slot_gone();
  if (ready_->closed()) return;
  Entry& entry = entries_[index];
  recorder_.keeping_failure(
      [&] { entry.acquired_on.use([&](StreamOrHost stream) { entry.point = point_in(stream); }); });
  acquired_.erase(std::find(acquired_.begin(), acquired_.end(), index));
  free_.push_front(index);
  send_deferred();
}

void ProducerState::close(bool finished, std::string_view cause) noexcept {
  const Lock lock(mutex_);
  if (ready_->closed()) return;
  const auto is_held = [&](std::uint32_t index) { return !entries_[index].is_deferred; };
  bool writing = std::any_of(acquired_.begin(), acquired_.end(), is_held);
  acquired_.erase(std::remove_if(acquired_.begin(), acquired_.end(), is_held), acquired_.end());
  send_deferred();
  recorder_.keeping_failure([&] {
    writing = writing || std::any_of(entries_.begin(), entries_.end(),
                                     [](const Entry& entry) { return entry.is_being_written(); });
  });
  if (writing || recorder_.failed()) ready_->holder().left_writing = 1;
  if (cause.empty() && !ready_->state().broken()) channel_->ring().header().last_ticket = sent_;
  if (finished && !recorder_.failed()) channel_->ring().header().finished = 1;
  if (!cause.empty()) ready_->mark_failed(cause);
  ready_->close();
  consumers_.close();
  use_.name.reset();
  if (held_ == 0) use_.memory.reset();
}

}  // namespace cuev::detail
