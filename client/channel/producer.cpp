// The public `Slot` and `Producer`.
#include <cuev/channel.hpp>
#include <exception>

#include "client/base/moved_from.hpp"
#include "client/channel/inherited_end.hpp"
#include "client/channel/producer_state.hpp"
#include "client/event/monitor/broken_wait_monitor.hpp"
#include "client/event/on_broken.hpp"

namespace cuev {

using detail::is_ours;
using detail::public_call;
using detail::unless_moved_from;

Slot::Slot(std::shared_ptr<detail::ProducerState> producer, std::uint32_t index)
    : producer_(std::move(producer)), index_(index) {}

Slot& Slot::operator=(Slot&& other) noexcept {
  Slot old(std::move(other));
  std::swap(producer_, old.producer_);
  std::swap(index_, old.index_);
  std::swap(is_filled_, old.is_filled_);
  return *this;
}

Slot::~Slot() {
  if (!is_ours(producer_)) return;
  if (is_filled_ && std::uncaught_exceptions() == 0) producer_->warn_of_dropped_slot();
  producer_->drop(index_);
}

void Slot::discard() noexcept {
  is_filled_ = false;
  const Slot dropped = std::move(*this);
}

detail::ProducerState& Slot::producer() const {
  return unless_moved_from(producer_, "this slot has been published or moved from; acquire another");
}

void* Slot::data() const {
  is_filled_ = true;
  producer().self_block().note_use();
  return producer().channel().data_of(index_);
}

std::size_t Slot::size() const { return producer().channel().ring().shape().slot_bytes; }

std::size_t Slot::offset() const {
  producer().self_block().note_use();
  return producer().channel().offset_of(index_);
}

void Slot::publish(StreamOrHost stream, std::size_t bytes, std::span<const std::byte> metadata) {
  public_call([&] { producer().publish(index_, stream, bytes, metadata); });
  producer_.reset();
}

Producer::Producer(std::shared_ptr<detail::ProducerState> state)
    : state_(std::move(state)), exceptions_at_start_(std::uncaught_exceptions()) {}

Producer& Producer::operator=(Producer&& other) noexcept {
  Producer old(std::move(other));
  std::swap(state_, old.state_);
  std::swap(exceptions_at_start_, old.exceptions_at_start_);
  return *this;
}

Producer::~Producer() {
  if (is_ours(state_)) state_->close(std::uncaught_exceptions() <= exceptions_at_start_);
}

detail::ProducerState& Producer::state() const { return unless_moved_from(state_); }

Slot Producer::acquire(StreamOrHost stream, Timeout timeout) const {
  return {state_, public_call([&] { return state().acquire(stream, timeout); })};
}

std::optional<Slot> Producer::try_acquire(StreamOrHost stream) const {
  const auto index = public_call([&] { return state().try_acquire(stream); });
  return index ? std::optional(Slot(state_, *index)) : std::nullopt;
}

void Producer::wait_for_consumers(std::size_t count, Timeout timeout) const {
  public_call([&] { state().wait_for_consumers(count, timeout); });
}

void Producer::wait_for_delivery(Timeout timeout) const {
  public_call([&] { state().wait_for_delivery(timeout); });
}

void Producer::synchronize(Ticket ticket, Timeout timeout) const {
  state().channel().require_ours("producer");
  state().channel().synchronize(state().ready(), ticket.value(), timeout);
}

Subscription Producer::on_broken(std::function<void(const PeerLost&)> callback) const {
  state().channel().require_ours("producer");
  return Subscription(detail::subscribe_to_break(state().ready(), std::move(callback)));
}

void Producer::close() noexcept {
  if (is_ours(state_)) state_->close(true);
}

void Producer::abandon() noexcept {
  if (is_ours(state_)) state_->close(false);
}

void Producer::abandon(std::string_view cause) noexcept {
  if (is_ours(state_)) state_->close(false, cause);
}

}  // namespace cuev
