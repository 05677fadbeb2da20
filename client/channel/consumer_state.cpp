#include "client/channel/consumer_state.hpp"

#include "client/base/warnings.hpp"
#include "client/connection/open_object.hpp"
#include "client/event/core/event_errors.hpp"
#include "client/event/host_wait.hpp"
#include "client/event/stream_scope.hpp"
#include "support/format.hpp"

namespace cuev::detail {

using namespace std::chrono_literals;

ConsumerState::ConsumerState(ChannelUse use)
    : use_(std::move(use)),
      ready_(channel_->open_ready()),
      done_(join()),
      recorder_(*done_, *channel_->wording()),
      entries_(channel_->ring().shape().slots) {}

std::shared_ptr<OpenEvent> ConsumerState::join() {
  auto joined = channel_->join_as_consumer();
  // First, so that the producer never counts a join that then fails.
  auto done =
      OpenEvent::make({channel_->connection(), {std::move(joined.done), joined.id, std::move(joined.fd)}},
                      channel_->wording());
  done->record_order().carries_data = false;
  const proto::Ring& ring = channel_->ring();
  consumer_index_ = joined.index;
  if (ring.shape().latest) claimer_ = std::make_unique<SlotClaimer>(ring, consumer_index_);
  const bool is_early = channel_->is_early();
  const bool is_alone = (joined.others & ~ring.header().closed) == 0;
  const std::uint64_t wanted = claimer_ ? 0 : is_early ? 1 : is_alone ? ring.furthest_received() + 1 : 0;
  ring.enter(consumer_index_, done->object(), wanted);
  // The daemon gives the consumer entry to nobody else while this opening lasts.
  next_ = ring.settle(consumer_index_, done->object(), ready_->issued()).value_or(1);
  channel_->stop_being_early();
  if (claimer_) next_ = 1;
  if (wanted != 0 && next_ > wanted) {
    warn(support::format(
        "a consumer joined {} too late for messages {} to {}; have the producer call wait_for_consumers",
        channel_->describe(), wanted, next_ - 1));
  }
  return done;
}

// Queues the stream's wait if it has.
bool ConsumerState::has_come(StreamOrHost stream, std::uint64_t ticket) {
  if (!stream.is_host()) check_stream(*ready_, stream.stream().get());
  if (known_complete_ >= ticket) return true;
  const proto::Progress progress = ready_->observe();
  known_complete_ = progress.completed;
  if (known_complete_ >= ticket) return true;
  if (progress.health != proto::Health::open) channel_->throw_ended(*ready_, ticket, progress.health);
  if (stream.is_host() || ready_->issued() < ticket) return false;
  try {
    ready_->stream_waiter().block(stream.stream().get(), ticket, {0s, WaitPolicy::spin});
  } catch (const PeerLost&) {
    throw broken_error(*ready_, ticket);
  }
  return true;
}

void ConsumerState::require_usable() const {
  if (ready_->closed())
    throw Closed(support::format("this consumer of {} is closed; join again", channel_->describe()));
  recorder_.check();
  require_recordable(*done_);  // or the producer no longer waits for this consumer
}

void ConsumerState::throw_damaged(std::uint64_t ticket) const {
  throw Error(
      support::format("message {} of {} is damaged; look for a stray write", ticket, channel_->describe()));
}

Message ConsumerState::hand_out(StreamOrHost stream, std::uint64_t ticket, std::uint64_t header_index) {
  const proto::RingShape& shape = channel_->ring().shape();
  proto::MessageHeader& shared = channel_->ring().message_header(header_index);
  const proto::MessageHeader message_header = shared;
  if (message_header.slot >= shape.slots || message_header.bytes > shape.slot_bytes ||
      message_header.metadata_bytes > shape.metadata_bytes)
    throw_damaged(ticket);
  Entry& entry = entry_of(header_index);
  entry.received_on = RememberedStream(stream);
  entry.metadata.assign(proto::Ring::metadata(shared),
                        proto::Ring::metadata(shared) + message_header.metadata_bytes);
  Message message;
  message.consumer_ = shared_from_this();
  message.ticket_ = Ticket{ticket};
  message.bytes_ = message_header.bytes;
  message.metadata_ = entry.metadata;
  message.index_ = message_header.slot;
  ++held_;
  self_block_.note_taken();
  if (ticket >= next_) {
    advance_to(ticket + 1);
  } else {
    put_back_.erase(ticket);
  }
  return message;
}

std::optional<Message> ConsumerState::take(StreamOrHost stream, std::uint64_t& wanted, bool& is_full) {
  channel_->require_ours("consumer");
  const std::lock_guard lock(mutex_);
  require_usable();
  wanted = next_wanted();
  if (has_put_back_.load(std::memory_order_relaxed)) has_put_back_ = false;
  if (!has_come(stream, wanted)) {
    is_full = holds_every_slot();
    return std::nullopt;
  }
  std::optional message(hand_out(stream, wanted, wanted));
  prefetch_later_messages();
  return message;
}

// A message header comes first, because it names the slot.
void ConsumerState::prefetch_later_messages() const {
  const proto::Ring& ring = channel_->ring();
  const std::uint64_t later = next_ + ChannelCore::kPrefetchDistance;
  if (later <= known_complete_) __builtin_prefetch(&ring.message_header(later));
  if (next_ > known_complete_) return;
  if (const void* data = channel_->host_data_of(ring.message_header(next_).slot)) __builtin_prefetch(data);
}

bool ConsumerState::is_blocked_by_itself() {
  if (self_block_.is_pipeline() || channel_->inherited()) return false;
  const std::lock_guard lock(mutex_);
  return holds_every_slot() && !ready_->has_answer_for(next_);
}

void ConsumerState::throw_blocked_by_itself() const {
  throw LimitExceeded(support::format(
      "this consumer's own messages block all {} slot(s) of {}, so no more can come; release the "
      "oldest, copy what must be kept, or create the channel with more slots",
      entries_.size(), channel_->describe()));
}

void ConsumerState::throw_timeout(std::uint64_t wanted, bool is_full, const Backoff& backoff) const {
  const char* reason = is_full ? "this consumer's own messages block every slot; release the oldest"
                       : ready_->issued() < wanted
                           ? "it is not published; check the producer and the other consumers"
                           : "the producer's stream has not reached it; check the producer";
  throw TimeoutError(
      support::format("timed out after {:g} s waiting for message {} of {}: {}, or allow longer",
                      support::seconds(backoff.timeout()), wanted, channel_->describe(), reason));
}

Message ConsumerState::receive(StreamOrHost stream, Timeout timeout) {
  if (claimer_) return receive_newest(stream, timeout);
  Backoff backoff(timeout, WaitPolicy::sleep);
  const auto is_deadlocked = [&] {
    return SelfBlock::has_waited_too_long(backoff) && is_blocked_by_itself();
  };
  for (bool in_time = true;;) {
    std::uint64_t wanted = 0;
    bool is_full = false;
    if (auto message = take(stream, wanted, is_full)) return std::move(*message);
    if (is_deadlocked()) throw_blocked_by_itself();
    if (!in_time) throw_timeout(wanted, is_full, backoff);
    const Backoff::Until until(backoff, [&] { return is_deadlocked() || has_put_back_; });
    in_time = wait_quietly(*ready_, wanted, stage_for(stream.is_host()), backoff) ||
              backoff.waited() < backoff.timeout();
  }
}

std::optional<Message> ConsumerState::try_receive(StreamOrHost stream) {
  std::uint64_t wanted = 0;
  bool is_full = false;
  auto message = claimer_ ? try_receive_newest(stream) : take(stream, wanted, is_full);
  if (!message) require_daemon_if_ipc(*ready_);
  return message;
}

std::optional<WaitDependency> ConsumerState::dependency(bool on_host, bool may_wait) {
  const auto lock = mutex_.take(may_wait);
  if (!lock) return WaitDependency{};
  if (ready_->closed() || recorder_.failed() || done_->health() == proto::Health::broken) return std::nullopt;
  if (claimer_) return dependency_for_newest();
  const std::uint64_t wanted = next_wanted();
  if (ready_->has_answer_for(wanted)) return std::nullopt;
  if (!on_host && ready_->state().issued() >= wanted) return std::nullopt;
  return WaitDependency{ready_->shared_from_this(), {wanted}, true, stage_for(on_host)};
}

bool ConsumerState::put_back(const Message& message) {
  if (channel_->inherited()) return false;
  const std::lock_guard lock(mutex_);
  const std::uint64_t ticket = message.ticket_.value();
  const bool is_newest = ticket + 1 == next_;
  if (ready_->closed() || (claimer_ && !is_newest)) return false;
  if (is_newest) {
    advance_to(ticket);
  } else {
    put_back_.insert(ticket);
  }
  if (claimer_) claimer_->give_back(message.index_, 0);
  --held_;
  has_put_back_ = true;
  ready_->state().wake();  // other threads wait for a later one
  return true;
}

void ConsumerState::release_locked(const Message& message, StreamOrHost stream) {
  self_block_.note_use();
  if (claimer_) {
    recorder_.record(stream);
    return claimer_->give_back(message.index_, stream.is_host() ? 0 : done_->state().issued());
  }
  const std::uint64_t ticket = message.ticket_.value();
  if (ticket != released_ + 1) {
    entry_of(ticket).point = recorder_.defer(stream);
    entry_of(ticket).is_deferred = true;
    if (ready_->closed()) note_releases_out_of_turn();
    return;
  }
  recorder_.record(stream);
  recorder_.keeping_failure([&] {
    for (++released_; std::exchange(entry_of(released_ + 1).is_deferred, false); ++released_) {
      recorder_.record(std::exchange(entry_of(released_ + 1).point, nullptr));
    }
  });
}

void ConsumerState::release(const Message& message, StreamOrHost stream) {
  channel_->require_ours("consumer");
  std::unique_lock lock(mutex_);
  recorder_.check();
  release_locked(message, stream);
  let_go_of(message, lock);
}

void ConsumerState::release_where_received(const Message& message) noexcept {
  std::unique_lock lock(mutex_);
  recorder_.keeping_failure([&] {
    entry_of(message).received_on.use([&](StreamOrHost stream) { release_locked(message, stream); });
  });
  let_go_of(message, lock);
}

// After a failure no record says when the reads end, so all the process's streams are waited for. A context
// that cannot be leaves the slot held until the close.
void ConsumerState::let_go_of(const Message& message, std::unique_lock<EndLock>& lock) noexcept {
  if (!recorder_.failed()) {
    --held_;
    return leave_if_finished();
  }
  lock.unlock();
  try {
    done_->contexts().after_streams([self = shared_from_this(), slot = message.index_](Drained drained) {
      const std::lock_guard later(self->mutex_);
      --self->held_;
      if (drained == Drained::wholly && self->claimer_) self->claimer_->give_back(slot, 0);
      if (drained == Drained::wholly && self->held_ == 0) self->done_->close();
      self->leave_if_finished();
    });
  } catch (const std::exception&) {
    return;  // out of memory: the slot goes back when this consumer is destroyed
  }
}

// They would wait behind a message that a closed consumer may keep for good.
void ConsumerState::note_releases_out_of_turn() noexcept {
  if (claimer_ || entries_.size() > proto::Cursor::kMostTracked || done_->closed()) return;
  recorder_.keeping_failure([&] {
    for (std::uint64_t ticket = released_ + 1; ticket < next_; ++ticket) {
      const Entry& entry = entry_of(ticket);
      if (entry.is_deferred && (!entry.point || entry.point->query()))
        channel_->ring().cursor(consumer_index_).note_done_with(ticket);
    }
  });
}

void ConsumerState::close() noexcept {
  const std::lock_guard lock(mutex_);
  if (ready_->closed()) return;
  ready_->close();
  // Once `done` is closed, the consumer entry may be another's.
  if (!done_->closed()) {
    note_releases_out_of_turn();
    channel_->ring().header().closed |= proto::bit_of(consumer_index_);
    done_->state().wake();
  }
  use_.name.reset();
  if (claimer_) claimer_->consumers().close();
  leave_if_finished();
}

// The event's close is itself deferred until its records have completed.
void ConsumerState::leave_if_finished() noexcept {
  if (held_ != 0 || !ready_->closed()) return;
  done_->close();
  use_.memory.reset();
}

}  // namespace cuev::detail
