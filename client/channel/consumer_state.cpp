#include "client/channel/consumer_state.hpp"

#include "support/text.hpp"

namespace cuev::detail {

using namespace std::chrono_literals;
using support::concat;

ConsumerState::ConsumerState(std::shared_ptr<const OpenChannel> channel)
    : channel_(std::move(channel)),
      ready_(channel_->open_ready()),
      done_(join()),
      recorder_(*done_),
      entries_(channel_->ring().shape().slots) {}

// `done` is a counter on any channel, so that a consumer's death never leaves the producer's stream stuck.
std::shared_ptr<EventHold> ConsumerState::join() {
  const Grant grant = channel_->join({.op = proto::Op::create, .kind = proto::Kind::counter});
  const proto::Reply& reply = grant.response.reply;
  auto done = EventHold::make(grant);  // first, so that the producer never counts a join that then fails
  done->mark_as_carrying_no_data();
  if (channel_->ring().shape().latest) borrower_ = std::make_unique<Borrower>(channel_->ring(), reply.place);
  channel_->ring().enter(reply.place, reply.object);
  // The daemon gives the place to nobody else while this hold lasts.
  next_ = channel_->ring().settle(reply.place, reply.object, ready_->issued()).value_or(1);
  if (borrower_) next_ = 1;
  return done;
}

// Queues the stream's wait if it has.
bool ConsumerState::has_come(StreamOrHost stream) {
  if (!stream.is_host()) ready_->check_stream(stream.stream().get());
  if (known_complete_ >= next_) return true;
  const proto::Progress progress = ready_->observe();
  known_complete_ = progress.completed;
  if (known_complete_ >= next_) return true;
  if (progress.health != proto::Health::open) channel_->throw_ended(*ready_, next_, progress.health);
  if (stream.is_host() || ready_->issued() < next_) return false;
  try {
    ready_->block(stream.stream().get(), next_, {0s, WaitPolicy::spin});
  } catch (const PeerLost&) {
    throw ready_->producer_lost(next_, proto::Health::broken);
  }
  return true;
}

void ConsumerState::require_usable() const {
  if (ready_->closed())
    throw Closed(concat("this consumer of ", channel_->describe(), " is closed; join again"));
  recorder_.check();
  done_->require_recordable();  // or the producer no longer waits for this consumer
}

void ConsumerState::throw_damaged(std::uint64_t ticket) const {
  throw Error(
      concat("message ", ticket, " of ", channel_->describe(), " is damaged; look for a stray write"));
}

// Of message `next_`.
Message ConsumerState::hand_out(StreamOrHost stream, std::uint64_t label_index) {
  const proto::RingShape& shape = channel_->ring().shape();
  proto::Label& shared = channel_->ring().label(label_index);
  const proto::Label label = shared;
  if (label.slot >= shape.slots || label.bytes > shape.slot_bytes ||
      label.metadata_bytes > shape.metadata_bytes)
    throw_damaged(next_);
  entry_of(label_index).received_on = RememberedStream(stream);
  Message message;
  message.consumer_ = shared_from_this();
  message.ticket_ = Ticket{next_++};
  message.bytes_ = label.bytes;
  message.metadata_ = {proto::Ring::metadata(shared), label.metadata_bytes};
  message.index_ = label.slot;
  ++held_;
  return message;
}

std::optional<Message> ConsumerState::take(StreamOrHost stream, std::uint64_t& wanted) {
  channel_->require_ours("consumer");
  const std::lock_guard lock(mutex_);
  require_usable();
  wanted = next_;
  if (!has_come(stream)) return std::nullopt;
  std::optional message(hand_out(stream, next_));
  prefetch_later_messages();
  return message;
}

// A label comes first, because it names the slot.
void ConsumerState::prefetch_later_messages() const {
  const proto::Ring& ring = channel_->ring();
  const std::uint64_t later = next_ + OpenChannel::kPrefetchDistance;
  if (later <= known_complete_) __builtin_prefetch(&ring.label(later));
  if (next_ > known_complete_) return;
  if (const void* data = channel_->host_data_of(ring.label(next_).slot)) __builtin_prefetch(data);
}

Message ConsumerState::receive(StreamOrHost stream, Timeout timeout) {
  if (borrower_) return receive_newest(stream, timeout);
  Pacer pacer(timeout, WaitPolicy::sleep);
  for (bool in_time = true;;) {
    std::uint64_t wanted = 0;
    if (auto message = take(stream, wanted)) return std::move(*message);
    if (!in_time) {
      const char* reason =
          ready_->issued() < wanted ? "it is not published" : "the producer's stream has not reached it";
      throw TimeoutError(concat("timed out after ", support::seconds(pacer.timeout()),
                                " s waiting for message ", wanted, " of ", channel_->describe(), ": ", reason,
                                "; check the producer and the other consumers, or allow longer"));
    }
    in_time = ready_->wait_quietly(wanted, EventHold::stage_for(stream.is_host()), pacer);
  }
}

std::optional<Message> ConsumerState::try_receive(StreamOrHost stream) {
  std::uint64_t wanted = 0;
  auto message = borrower_ ? try_receive_newest(stream) : take(stream, wanted);
  if (!message) ready_->require_daemon_if_ipc();
  return message;
}

std::optional<Need> ConsumerState::need(bool on_host, bool may_wait) {
  const auto lock = mutex_.take(may_wait);
  if (!lock) return Need{};
  if (ready_->closed() || recorder_.failed() || done_->health() == proto::Health::broken) return std::nullopt;
  if (borrower_) return need_for_newest();
  if (ready_->has_answer_for(next_)) return std::nullopt;
  if (!on_host && ready_->state().issued() >= next_) return std::nullopt;
  return Need{ready_->shared_from_this(), {next_}, true, EventHold::stage_for(on_host)};
}

void ConsumerState::release_locked(const Message& message, StreamOrHost stream) {
  if (borrower_) {
    recorder_.record(stream);
    return borrower_->give_back(message.index_, stream.is_host() ? 0 : done_->state().issued());
  }
  const std::uint64_t ticket = message.ticket_.value();
  if (ticket != released_ + 1) {
    entry_of(ticket).mark = recorder_.put_off(stream);
    entry_of(ticket).put_off = true;
    return;
  }
  recorder_.record(stream);
  recorder_.keeping_failure([&] {
    for (++released_; std::exchange(entry_of(released_ + 1).put_off, false); ++released_) {
      recorder_.record(std::exchange(entry_of(released_ + 1).mark, nullptr));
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
void ConsumerState::let_go_of(const Message& message, std::unique_lock<SpinLock>& lock) noexcept {
  if (!recorder_.failed()) {
    --held_;
    return leave_if_finished();
  }
  lock.unlock();
  try {
    done_->after_streams([self = shared_from_this(), slot = message.index_](Drained drained) {
      const std::lock_guard later(self->mutex_);
      --self->held_;
      if (drained == Drained::wholly && self->borrower_) self->borrower_->give_back(slot, 0);
      if (drained == Drained::wholly && self->held_ == 0) self->done_->close();
      self->leave_if_finished();
    });
  } catch (const std::exception&) {
    return;  // out of memory: the slot goes back when this consumer is destroyed
  }
}

void ConsumerState::close() noexcept {
  const std::lock_guard lock(mutex_);
  ready_->close();
  if (borrower_) borrower_->roster().close();
  leave_if_finished();
}

// The event's close is itself put off until its records have completed.
void ConsumerState::leave_if_finished() noexcept {
  if (held_ == 0 && ready_->closed()) done_->close();
}

}  // namespace cuev::detail
