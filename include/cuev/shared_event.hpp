#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include <cuev/device.hpp>
#include <cuev/elapsed.hpp>
#include <cuev/errors.hpp>
#include <cuev/ipc_handle.hpp>
#include <cuev/stream.hpp>
#include <cuev/subscription.hpp>
#include <cuev/ticket.hpp>
#include <cuev/timeout.hpp>
#include <cuev/token.hpp>

namespace cuev {

namespace detail {
class OpenEvent;
template <class Object>
class ForkAwareHandle;
}  // namespace detail

/// What a `SharedEvent` is made of.
enum class EventKind {
  ipc,      ///< A CUDA interprocess event, on one GPU.
  counter,  ///< A word of shared host memory that streams and threads write.
};

/// An event that several processes hold. Its records are numbered, and complete in that order.
///
/// Every call is thread-safe. With no ticket, a call means the latest record, or the first if there is none.
/// A wait for a ticket that can no longer complete throws `PeerLost`, `Closed` or `DaemonLost`.
class CUEV_API SharedEvent {
 public:
  SharedEvent(SharedEvent&& other) noexcept;
  SharedEvent& operator=(SharedEvent&& other) noexcept;
  ~SharedEvent();

  /// Queues a record that completes after the work now on `stream`.
  /// The timeout covers waiting for another thread or process to leave its own `record`.
  Ticket record(Stream stream, Timeout timeout = {}) const;

  /// Completes a record from this thread, after waiting for earlier ones. Counters only.
  Ticket record(Host /*host*/, Timeout timeout = {}) const;

  /// Makes later work on `stream` wait for the ticket. The thread waits, up to `timeout`, until it is issued.
  /// If the event then breaks, that work is held back until a call has thrown `PeerLost` for it or an
  /// `on_broken` callback has run. A process that is not told so within 4 s ends with
  /// `peer_lost_exit_status`.
  void block(Stream stream, std::optional<Ticket> ticket = {}, Timeout timeout = {},
             WaitPolicy policy = WaitPolicy::sleep) const;
  void block(Stream stream, Timeout timeout) const { block(stream, std::nullopt, timeout); }

  /// Makes this thread wait until the ticket has completed.
  void synchronize(std::optional<Ticket> ticket = {}, Timeout timeout = {},
                   WaitPolicy policy = WaitPolicy::sleep) const;
  void synchronize(Timeout timeout) const { synchronize(std::nullopt, timeout); }

  /// Whether the ticket has completed. Throws what a wait would if it never can.
  [[nodiscard]] bool query(std::optional<Ticket> ticket = {}) const;

  /// Waits for a ticket above `after`, and returns the newest that has completed.
  Ticket wait_next(Ticket after, Timeout timeout = {}, WaitPolicy policy = WaitPolicy::sleep) const;

  /// Calls `callback` once, on the client's background thread, when the event is or becomes broken.
  /// It may create and open objects, but must not wait for a ticket: that thread has other work.
  Subscription on_broken(std::function<void(const PeerLost&)> callback) const;

  /// The time from one completed record to another, of this event or of `other`. Both must have been created
  /// with `timing`, and recorded on one GPU, or both from the host. Needs no CUDA context.
  /// Throws `TimingDisabled`, `NotRecorded`, `NotComplete`, or `TicketTooOld` after 1,024 newer records.
  [[nodiscard]] Elapsed elapsed_time(Ticket start, const SharedEvent& other, Ticket end) const;
  [[nodiscard]] Elapsed elapsed_time(Ticket start, Ticket end) const {
    return elapsed_time(start, *this, end);
  }

  /// Whether it was created with `timing`.
  [[nodiscard]] bool timing() const;

  /// The newest ticket that has been recorded.
  [[nodiscard]] Ticket issued() const;

  /// The newest ticket that has completed.
  [[nodiscard]] Ticket completed() const;

  /// The name that the event was created with.
  [[nodiscard]] const std::string& name() const;

  /// Which of the two kinds it is.
  [[nodiscard]] EventKind kind() const;

  /// The GPU of an `ipc` event; none for a counter.
  [[nodiscard]] std::optional<Device> device() const;

  /// The raw handle of an `ipc` event. Records made through it get no ticket and no promise.
  [[nodiscard]] IpcHandle ipc_handle() const;

  /// A token that keeps the event, but not its name, until first opened or for 10 minutes.
  [[nodiscard]] Token share() const;

  /// Lets go of the event without blocking. Records already queued still complete.
  void close() noexcept;

  /// The same, but to waiters it is a death: if no recorder is left, they get `PeerLost` with the first 52
  /// bytes of `cause`, and not `Closed`.
  void abandon(std::string_view cause = {}) noexcept;

 private:
  friend class Client;
  friend class Waitable;
  explicit SharedEvent(std::shared_ptr<detail::OpenEvent> event);

  std::unique_ptr<detail::ForkAwareHandle<detail::OpenEvent>> handle_;
};

}  // namespace cuev
