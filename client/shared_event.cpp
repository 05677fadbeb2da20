#include <cuev/shared_event.hpp>

#include "client/event_hold.hpp"
#include "client/handle.hpp"

namespace cuev {

using detail::telling;
using Handle = detail::Handle<detail::EventHold>;

SharedEvent::SharedEvent(std::shared_ptr<detail::EventHold> hold)
    : handle_(std::make_unique<Handle>(std::move(hold))) {}
SharedEvent::SharedEvent(SharedEvent&& other) noexcept = default;
SharedEvent& SharedEvent::operator=(SharedEvent&& other) noexcept = default;
SharedEvent::~SharedEvent() = default;

Ticket SharedEvent::record(Stream stream, Timeout timeout) const {
  auto& hold = Handle::of(handle_).usable(timeout);
  const Ticket ticket{telling([&] { return hold.record(stream.get(), {timeout, WaitPolicy::sleep}); })};
  hold.trace(TraceAction::record, stream, ticket);
  return ticket;
}

Ticket SharedEvent::record(Host /*host*/, Timeout timeout) const {
  auto& hold = Handle::of(handle_).usable(timeout);
  const Ticket ticket{telling([&] { return hold.record_from_host({timeout, WaitPolicy::sleep}); })};
  hold.trace(TraceAction::record, std::nullopt, ticket);
  return ticket;
}

void SharedEvent::block(Stream stream, std::optional<Ticket> ticket, Timeout timeout,
                        WaitPolicy policy) const {
  auto& hold = Handle::of(handle_).usable(timeout);
  const std::uint64_t wanted = hold.resolve(ticket);
  telling([&] { hold.block(stream.get(), wanted, {timeout, policy}); });
  hold.trace(TraceAction::wait, stream, Ticket{wanted});
}

void SharedEvent::synchronize(std::optional<Ticket> ticket, Timeout timeout, WaitPolicy policy) const {
  auto& hold = Handle::of(handle_).usable(timeout);
  const std::uint64_t wanted = hold.resolve(ticket);
  telling([&] { hold.synchronize(wanted, {timeout, policy}); });
  hold.trace(TraceAction::synchronize, std::nullopt, Ticket{wanted});
}

bool SharedEvent::query(std::optional<Ticket> ticket) const {
  auto& hold = Handle::of(handle_).usable();
  return telling([&hold, wanted = hold.resolve(ticket)] { return hold.query(wanted); });
}

Ticket SharedEvent::wait_next(Ticket after, Timeout timeout, WaitPolicy policy) const {
  auto& hold = Handle::of(handle_).usable(timeout);
  const Ticket newest{telling([&] { return hold.synchronize(after.next().value(), {timeout, policy}); })};
  hold.trace(TraceAction::synchronize, std::nullopt, newest);
  return newest;
}

Subscription SharedEvent::on_broken(std::function<void(const PeerLost&)> callback) const {
  return Subscription(Handle::of(handle_).usable().subscribe(std::move(callback)));
}

Elapsed SharedEvent::elapsed_time(Ticket start, const SharedEvent& other, Ticket end) const {
  return telling([&] {
    return Handle::of(handle_).usable().elapsed_time(start.value(), Handle::of(other.handle_).usable(),
                                                     end.value());
  });
}

bool SharedEvent::timing() const { return Handle::of(handle_).facts().has_timing(); }

Ticket SharedEvent::issued() const { return Ticket{Handle::of(handle_).usable().issued()}; }

Ticket SharedEvent::completed() const { return Ticket{Handle::of(handle_).usable().completed()}; }

const std::string& SharedEvent::name() const { return Handle::of(handle_).facts().name(); }

EventKind SharedEvent::kind() const {
  return Handle::of(handle_).facts().is_ipc() ? EventKind::ipc : EventKind::counter;
}

std::optional<Device> SharedEvent::device() const { return Handle::of(handle_).facts().device(); }

IpcHandle SharedEvent::ipc_handle() const { return Handle::of(handle_).usable().ipc_handle(); }

Token SharedEvent::share() const { return Handle::of(handle_).usable().share(); }

void SharedEvent::abandon(std::string_view cause) noexcept {
  if (detail::EventHold* hold = handle_ ? handle_->if_ours() : nullptr) hold->abandon(cause);
  close();
}

void SharedEvent::close() noexcept {
  if (handle_) handle_->close();
}

}  // namespace cuev
