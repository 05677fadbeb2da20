#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <cuev/shared_event.hpp>

namespace cuev {

namespace detail {
struct Access;
struct ClaimedItem;
class OpenQueue;
}  // namespace detail

/// Which call of a `Queue` a `Waitable` stands for.
enum class QueueCall { get, next, put };

/// One run of bytes in an item, in host memory or on a GPU.
struct QueuePart {
  const void* data = nullptr;
  std::size_t size = 0;
  bool on_gpu = false;
};

/// Where one part of an item is to be copied.
struct QueueTarget {
  std::size_t part = 0;
  void* data = nullptr;
  bool on_gpu = false;
};

/// An item that this process has taken from a queue. Its data is complete, and stays in its producer's shared
/// memory until it is released, which the destructor does. For one thread at a time.
class CUEV_API QueueItem {
 public:
  QueueItem(QueueItem&& other) noexcept;
  QueueItem& operator=(QueueItem&& other) noexcept;
  ~QueueItem();

  /// How many parts were put.
  [[nodiscard]] std::size_t parts() const;

  /// A part, where it lies. Parts begin at multiples of 64 bytes.
  [[nodiscard]] QueuePart part(std::size_t index = 0) const;

  /// The GPU of the parts that are on one; none if there are none.
  [[nodiscard]] std::optional<Device> device() const;

  /// Copies parts out. A copy into host memory has finished when this returns, and one onto a GPU is queued
  /// on `stream`. The item may be released at once either way.
  void copy(std::span<const QueueTarget> targets, Stream stream = {});

  /// Gives the memory back, once the work now on `stream` is done. Call it if that work reads a part.
  void release(StreamOrHost stream);

 private:
  friend class Queue;
  friend struct detail::Access;
  QueueItem(std::shared_ptr<detail::OpenQueue> queue, std::unique_ptr<detail::ClaimedItem> item);
  [[nodiscard]] detail::ClaimedItem& claimed() const;
  void let_go() noexcept;

  std::shared_ptr<detail::OpenQueue> queue_;
  std::unique_ptr<detail::ClaimedItem> item_;
};

/// Carries items of any size from any number of processes to any number of others. Each item goes to one
/// consumer, oldest first, except that an item whose GPU data is not there yet holds up only its own
/// producer's. Every call is thread-safe.
class CUEV_API Queue {
 public:
  Queue(Queue&& other) noexcept;
  Queue& operator=(Queue&& other) noexcept;

  /// Closes it; or abandons it, if an exception is unwinding the stack.
  ~Queue();

  /// Copies an item in, and waits while the queue is full. Parts on a GPU are copied on `stream`, so later
  /// work there may overwrite them, and the thread does not wait for that. Throws `PeerLost`, in place of
  /// waiting, if no consumer is left and one of them died.
  void put(std::span<const QueuePart> parts, Stream stream = {}, Timeout timeout = {}) const;
  void put(std::span<const std::byte> bytes, Timeout timeout = {}) const {
    const QueuePart part{bytes.data(), bytes.size()};
    put({&part, 1}, {}, timeout);
  }

  /// The same, but false where that would wait or throw `PeerLost`.
  [[nodiscard]] bool try_put(std::span<const QueuePart> parts, Stream stream = {}) const;

  /// Takes the next item. Throws `PeerLost`, in place of waiting, if no producer is left and one of them
  /// died. A token puts that off for 30 s, or until its holder gets. An item with parts on a GPU starts CUDA,
  /// and stays in the queue if that fails.
  [[nodiscard]] QueueItem get(Timeout timeout = {}) const;

  /// The same, but none where that would wait or throw `PeerLost`.
  [[nodiscard]] std::optional<QueueItem> try_get() const;

  /// Waits for one item, and takes up to `most` of those that are there. After the timeout it gives none.
  [[nodiscard]] std::vector<QueueItem> get_many(std::size_t most, Timeout timeout = {}) const;

  /// As `get`, but none once the queue is empty and every producer has finished. A process that has a token
  /// or has opened the queue counts as a producer until it gets or closes it, or for 3 s after it last shared
  /// it.
  [[nodiscard]] std::optional<QueueItem> next(Timeout timeout = {}) const;

  /// Says that this holder has no more to put, as closing does. A later `put` takes that back.
  void finish() const;

  /// Waits until the GPU data of all that this holder has put is in the queue. It works after `close` too.
  void flush(Timeout timeout = {}) const;

  /// How many items have been put and not taken.
  [[nodiscard]] std::size_t size() const;

  /// How many it may hold; 0 for any number.
  [[nodiscard]] std::size_t max_items() const;

  /// The shared memory that it has now, on the host and on GPUs.
  [[nodiscard]] std::size_t memory_bytes() const;

  /// The name that the queue was created with.
  [[nodiscard]] const std::string& name() const;

  /// A token that keeps the queue until first opened or for 10 minutes.
  [[nodiscard]] Token share() const;

  /// Lets go of the queue without blocking. What was put stays in it.
  void close() noexcept;

  /// The same, but to the others it is a death. Their errors include the first 52 bytes of `cause`.
  void abandon(std::string_view cause = {}) noexcept;

 private:
  friend class Client;
  friend class Waitable;
  friend struct detail::Access;
  explicit Queue(std::shared_ptr<detail::OpenQueue> queue);
  [[nodiscard]] std::optional<QueueItem> take(QueueCall call, Timeout timeout, bool throws_on_timeout) const;

  std::unique_ptr<detail::ForkAwareHandle<detail::OpenQueue>> handle_;
  int exceptions_at_start_;
};

}  // namespace cuev
