#pragma once

#include <cstddef>
#include <functional>
#include <initializer_list>
#include <memory>
#include <optional>
#include <span>

#include <cuev/channel.hpp>
#include <cuev/queue.hpp>

namespace cuev {

namespace detail {
class Condition;
class ReadyFd;
}  // namespace detail

/// Something to wait for without giving it a thread. It is **ready** when the call that it stands for would
/// not wait, whether that call would succeed or throw. It does not keep its event or end open.
/// Cheap to copy, and thread-safe. It stays in the process that made it.
class CUEV_API Waitable {
 public:
  /// Stands for `synchronize`. With no ticket: the latest record now, or the first if there is none.
  Waitable(const SharedEvent& event, std::optional<Ticket> ticket = {});

  /// Stands for `receive(stream)`. Follow it with `try_receive`.
  Waitable(const Consumer& consumer, StreamOrHost stream = host);

  /// Stands for `acquire(stream)`. Follow it with `try_acquire`, which may still find no slot just after
  /// a consumer has joined, or a slot was dropped on a stream.
  Waitable(const Producer& producer, StreamOrHost stream = host);

  /// Stands for that call. Follow it with the same call and no time to wait, since another process may come
  /// first.
  Waitable(const Queue& queue, QueueCall call = QueueCall::get);

  Waitable(const Waitable&) = default;
  Waitable& operator=(const Waitable&) = default;

  /// Whether it is ready. For a ticket that can no longer complete, or a queue whose other side is lost,
  /// throws what a wait would.
  [[nodiscard]] bool query() const;

  /// Calls `callback` once when it is ready: now if it is, else on the one thread that serves all such waits.
  /// So the callback must not block.
  Subscription on_ready(std::function<void()> callback) const;

 private:
  friend CUEV_API std::size_t wait_any(std::span<const Waitable> waitables, Timeout timeout);

  std::shared_ptr<detail::Condition> condition_;
};

/// Waits until one is ready, and returns the index of the first that is. If that is a ticket that can no
/// longer complete, throws what its wait would.
CUEV_API std::size_t wait_any(std::span<const Waitable> waitables, Timeout timeout = {});

inline std::size_t wait_any(std::initializer_list<Waitable> waitables, Timeout timeout = {}) {
  return wait_any(std::span(waitables.begin(), waitables.size()), timeout);
}

/// A descriptor for `poll`, `select` or `epoll`. It becomes readable when a `Waitable` is ready, which
/// includes having failed, and stays so until `reset`. Do not read or close it. For one thread at a time.
class CUEV_API Pollable {
 public:
  explicit Pollable(const Waitable& waitable);
  Pollable(Pollable&& other) noexcept;
  Pollable& operator=(Pollable&& other) noexcept;
  ~Pollable();

  /// The same for the object's whole life.
  [[nodiscard]] int fd() const;

  /// Waits anew, as for a consumer's next message. If that is ready, the descriptor is at once readable
  /// again.
  void reset();

  /// The same, for something else, such as the next ticket.
  void reset(const Waitable& waitable);

 private:
  std::unique_ptr<detail::ReadyFd> ready_fd_;
};

}  // namespace cuev
