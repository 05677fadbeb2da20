#include <cuev/shared_event.hpp>

#include "client/event_hold.hpp"
#include "client/handle.hpp"

namespace cuev {

using Handle = detail::Handle<detail::EventHold>;

SharedEvent::SharedEvent(std::shared_ptr<detail::EventHold> hold)
    : handle_(std::make_unique<Handle>(std::move(hold))) {}
SharedEvent::SharedEvent(SharedEvent&& other) noexcept = default;
SharedEvent& SharedEvent::operator=(SharedEvent&& other) noexcept = default;
SharedEvent::~SharedEvent() = default;

Ticket SharedEvent::record(Stream stream, Timeout timeout) const {
  return Ticket{Handle::of(handle_).usable(timeout).record(stream.get(), {timeout, WaitPolicy::sleep})};
}

Ticket SharedEvent::record(Host /*host*/, Timeout timeout) const {
  return Ticket{Handle::of(handle_).usable(timeout).record_from_host({timeout, WaitPolicy::sleep})};
}

void SharedEvent::block(Stream stream, std::optional<Ticket> ticket, Timeout timeout,
                        WaitPolicy policy) const {
  Handle::of(handle_).usable(timeout).block(stream.get(), ticket, {timeout, policy});
}

void SharedEvent::synchronize(std::optional<Ticket> ticket, Timeout timeout, WaitPolicy policy) const {
  Handle::of(handle_).usable(timeout).synchronize(ticket, {timeout, policy});
}

bool SharedEvent::query(std::optional<Ticket> ticket) const {
  return Handle::of(handle_).usable().query(ticket);
}

Ticket SharedEvent::wait_next(Ticket after, Timeout timeout, WaitPolicy policy) const {
  return Ticket{Handle::of(handle_).usable(timeout).synchronize(after.next(), {timeout, policy})};
}

Subscription SharedEvent::on_broken(std::function<void(const PeerLost&)> callback) const {
  return Subscription(Handle::of(handle_).usable().subscribe(std::move(callback)));
}

Ticket SharedEvent::issued() const { return Ticket{Handle::of(handle_).usable().issued()}; }

Ticket SharedEvent::completed() const { return Ticket{Handle::of(handle_).usable().completed()}; }

const std::string& SharedEvent::name() const { return Handle::of(handle_).facts().name(); }

EventKind SharedEvent::kind() const {
  return Handle::of(handle_).facts().is_ipc() ? EventKind::ipc : EventKind::counter;
}

std::optional<Device> SharedEvent::device() const { return Handle::of(handle_).facts().device(); }

IpcHandle SharedEvent::ipc_handle() const { return Handle::of(handle_).usable().ipc_handle(); }

Token SharedEvent::share() const { return Handle::of(handle_).usable().share(); }

void SharedEvent::close() noexcept {
  if (handle_) handle_->close();
}

}  // namespace cuev
