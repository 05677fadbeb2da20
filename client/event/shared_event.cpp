#include <cuev/shared_event.hpp>

#include "client/connection/fork_aware_handle.hpp"
#include "client/event/elapsed_time.hpp"
#include "client/event/host_wait.hpp"
#include "client/event/monitor/broken_wait_monitor.hpp"
#include "client/event/on_broken.hpp"
#include "client/event/open_event.hpp"
#include "support/format.hpp"

namespace cuev {

using detail::public_call;
using EventHandle = detail::ForkAwareHandle<detail::OpenEvent>;

SharedEvent::SharedEvent(std::shared_ptr<detail::OpenEvent> event)
    : handle_(std::make_unique<EventHandle>(std::move(event))) {}
SharedEvent::SharedEvent(SharedEvent&& other) noexcept = default;
SharedEvent& SharedEvent::operator=(SharedEvent&& other) noexcept = default;
SharedEvent::~SharedEvent() = default;

Ticket SharedEvent::record(Stream stream, Timeout timeout) const {
  auto& event = EventHandle::of(handle_).usable(timeout);
  const Ticket ticket{public_call([&] {
    return event.recorder().record(stream.get(), {timeout, WaitPolicy::sleep});
  })};
  event.trace(TraceAction::record, stream, ticket);
  return ticket;
}

Ticket SharedEvent::record(Host /*host*/, Timeout timeout) const {
  auto& event = EventHandle::of(handle_).usable(timeout);
  const Ticket ticket{public_call([&] {
    return event.recorder().record_from_host({timeout, WaitPolicy::sleep});
  })};
  event.trace(TraceAction::record, std::nullopt, ticket);
  return ticket;
}

void SharedEvent::block(Stream stream, std::optional<Ticket> ticket, Timeout timeout,
                        WaitPolicy policy) const {
  auto& event = EventHandle::of(handle_).usable(timeout);
  const std::uint64_t wanted = event.resolve(ticket);
  public_call([&] { event.stream_waiter().block(stream.get(), wanted, {timeout, policy}); });
  event.trace(TraceAction::wait, stream, Ticket{wanted});
}

void SharedEvent::synchronize(std::optional<Ticket> ticket, Timeout timeout, WaitPolicy policy) const {
  auto& event = EventHandle::of(handle_).usable(timeout);
  const std::uint64_t wanted = event.resolve(ticket);
  public_call([&] { detail::synchronize_ticket(event, wanted, {timeout, policy}); });
  event.trace(TraceAction::synchronize, std::nullopt, Ticket{wanted});
}

bool SharedEvent::query(std::optional<Ticket> ticket) const {
  auto& event = EventHandle::of(handle_).usable();
  return public_call(
      [&event, wanted = event.resolve(ticket)] { return detail::query_ticket(event, wanted); });
}

Ticket SharedEvent::wait_next(Ticket after, Timeout timeout, WaitPolicy policy) const {
  auto& event = EventHandle::of(handle_).usable(timeout);
  const Ticket newest{public_call([&] {
    return detail::synchronize_ticket(event, after.next().value(), {timeout, policy});
  })};
  event.trace(TraceAction::synchronize, std::nullopt, newest);
  return newest;
}

Subscription SharedEvent::on_broken(std::function<void(const PeerLost&)> callback) const {
  return Subscription(detail::subscribe_to_break(EventHandle::of(handle_).usable(), std::move(callback)));
}

Elapsed SharedEvent::elapsed_time(Ticket start, const SharedEvent& other, Ticket end) const {
  return public_call([&] {
    auto& first = EventHandle::of(handle_).usable();
    return detail::elapsed_between(first, start.value(), EventHandle::of(other.handle_).usable(),
                                   end.value());
  });
}

bool SharedEvent::timing() const { return EventHandle::of(handle_).info().timestamps() != nullptr; }
Ticket SharedEvent::issued() const { return Ticket{EventHandle::of(handle_).usable().issued()}; }
Ticket SharedEvent::completed() const { return Ticket{EventHandle::of(handle_).usable().completed()}; }
const std::string& SharedEvent::name() const { return EventHandle::of(handle_).info().name(); }

EventKind SharedEvent::kind() const {
  return EventHandle::of(handle_).info().is_ipc() ? EventKind::ipc : EventKind::counter;
}

std::optional<Device> SharedEvent::device() const { return EventHandle::of(handle_).info().device(); }

IpcHandle SharedEvent::ipc_handle() const {
  const auto& event = EventHandle::of(handle_).usable();
  if (event.ipc() != nullptr) return event.ipc()->give_out_handle();
  event.require_open();
  throw InvalidArgument(
      support::format("{} is a counter, which has no CUDA handle; use create_event", event.describe()));
}

Token SharedEvent::share() const { return EventHandle::of(handle_).usable().share(); }

void SharedEvent::abandon(std::string_view cause) noexcept {
  if (detail::OpenEvent* event = handle_ ? handle_->if_ours() : nullptr) event->abandon(cause);
  close();
}

void SharedEvent::close() noexcept {
  if (handle_) handle_->close();
}

}  // namespace cuev
