#include <cuev/channel.hpp>

#include "client/channel/consumer_state.hpp"
#include "client/channel/open_channel.hpp"
#include "client/channel/producer_state.hpp"
#include "client/connection/fork_aware_handle.hpp"
#include "client/event/on_broken.hpp"

namespace cuev {

using ChannelHandle = detail::ForkAwareHandle<detail::OpenChannel>;

Channel::Channel(std::shared_ptr<detail::OpenChannel> channel)
    : handle_(std::make_unique<ChannelHandle>(std::move(channel))) {}
Channel::Channel(Channel&& other) noexcept = default;
Channel& Channel::operator=(Channel&& other) noexcept = default;
Channel::~Channel() = default;

Producer Channel::producer() const {
  return Producer(std::make_shared<detail::ProducerState>(ChannelHandle::of(handle_).usable().use()));
}

Consumer Channel::consumer() const {
  return Consumer(std::make_shared<detail::ConsumerState>(ChannelHandle::of(handle_).usable().use()));
}

void Channel::synchronize(Ticket ticket, Timeout timeout) const {
  const auto& channel = ChannelHandle::of(handle_).usable(timeout);
  channel.use().channel->synchronize(channel.ready(), ticket.value(), timeout);
}

Subscription Channel::on_broken(std::function<void(const PeerLost&)> callback) const {
  return Subscription(
      detail::subscribe_to_break(ChannelHandle::of(handle_).usable().ready(), std::move(callback)));
}

Ticket Channel::published() const { return Ticket{ChannelHandle::of(handle_).usable().ready().issued()}; }

std::shared_ptr<const SharedBuffer> Channel::buffer() const {
  return ChannelHandle::of(handle_).usable().use().memory;
}

const std::string& Channel::name() const { return ChannelHandle::of(handle_).info().name(); }

std::size_t Channel::slots() const { return ChannelHandle::of(handle_).info().shape().slots; }

std::size_t Channel::slot_bytes() const { return ChannelHandle::of(handle_).info().shape().slot_bytes; }

EventKind Channel::kind() const {
  return ChannelHandle::of(handle_).info().ready().is_ipc() ? EventKind::ipc : EventKind::counter;
}

ChannelMode Channel::mode() const {
  return ChannelHandle::of(handle_).info().shape().latest ? ChannelMode::latest : ChannelMode::queue;
}

Token Channel::share() const {
  const auto& channel = ChannelHandle::of(handle_).usable();
  channel.note_it_may_outlast_us();
  return channel.share();
}

void Channel::close() noexcept {
  if (handle_) handle_->close();
}

}  // namespace cuev
