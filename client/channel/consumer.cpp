// The public `Message` and `Consumer`.
#include <cuev/channel.hpp>

#include "client/base/moved_from.hpp"
#include "client/channel/consumer_state.hpp"
#include "client/channel/inherited_end.hpp"
#include "client/event/monitor/broken_wait_monitor.hpp"
#include "client/event/on_broken.hpp"

namespace cuev {

using detail::is_ours;
using detail::public_call;
using detail::unless_moved_from;

Message& Message::operator=(Message&& other) noexcept {
  Message old(std::move(other));
  std::swap(consumer_, old.consumer_);
  std::swap(ticket_, old.ticket_);
  std::swap(index_, old.index_);
  bytes_ = old.bytes_;
  metadata_ = old.metadata_;
  return *this;
}

Message::~Message() {
  if (is_ours(consumer_)) consumer_->release_where_received(*this);
}

detail::ConsumerState& Message::consumer() const {
  return unless_moved_from(consumer_,
                           "this message has been released or moved from; copy what is needed before that");
}

const void* Message::data() const {
  consumer().self_block().note_use();
  return consumer().channel().data_of(index_);
}

std::size_t Message::offset() const {
  consumer().self_block().note_use();
  return consumer().channel().offset_of(index_);
}

std::span<const std::byte> Message::metadata() const {
  static_cast<void>(consumer());
  return metadata_;
}

void Message::release(StreamOrHost stream) {
  consumer().release(*this, stream);
  consumer_.reset();
}

Consumer::Consumer(std::shared_ptr<detail::ConsumerState> state) : state_(std::move(state)) {}

Consumer& Consumer::operator=(Consumer&& other) noexcept {
  Consumer old(std::move(other));
  std::swap(state_, old.state_);
  return *this;
}

Consumer::~Consumer() { close(); }

detail::ConsumerState& Consumer::state() const { return unless_moved_from(state_); }

Message Consumer::receive(StreamOrHost stream, Timeout timeout) const {
  return public_call([&] { return state().receive(stream, timeout); });
}

std::optional<Message> Consumer::try_receive(StreamOrHost stream) const {
  return public_call([&] { return state().try_receive(stream); });
}

void Consumer::synchronize(Ticket ticket, Timeout timeout) const {
  state().channel().require_ours("consumer");
  state().channel().synchronize(state().ready(), ticket.value(), timeout);
}

Subscription Consumer::on_broken(std::function<void(const PeerLost&)> callback) const {
  state().channel().require_ours("consumer");
  return Subscription(detail::subscribe_to_break(state().ready(), std::move(callback)));
}

void Consumer::close() noexcept {
  if (is_ours(state_)) state_->close();
}

}  // namespace cuev
