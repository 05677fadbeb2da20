#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include <cuev/shared_buffer.hpp>
#include <cuev/shared_event.hpp>

namespace cuev {

namespace detail {
struct Access;
class OpenChannel;
class ConsumerState;
class ProducerState;
}  // namespace detail

/// Which messages a channel's consumers get.
enum class ChannelMode {
  queue,   ///< Every one. The slowest consumer sets the pace.
  latest,  ///< The newest that is complete. The producer waits for no consumer, and together they hold
           ///< up to `slots - 2`.
};

/// A producer's turn to fill one slot. Unpublished, it uses no ticket. If it is destroyed so after `data` was
/// called, and not by an exception, a line on standard error says that. For one thread at a time.
class CUEV_API Slot {
 public:
  Slot(Slot&& other) noexcept = default;
  Slot& operator=(Slot&& other) noexcept;
  ~Slot();

  /// The page-aligned memory, for the stream or thread that acquired it. On a GPU this starts CUDA.
  [[nodiscard]] void* data() const;

  /// The channel's `slot_bytes`.
  [[nodiscard]] std::size_t size() const;

  /// Where the memory lies in the channel's buffer.
  [[nodiscard]] std::size_t offset() const;

  /// Sends the first `bytes`, once the work now on `stream` is done, with a copy of `metadata`. Never waits.
  /// Messages go out in the order in which their slots were acquired.
  void publish(StreamOrHost stream, std::size_t bytes, std::span<const std::byte> metadata = {});

  /// Gives the slot up on purpose, if it has not been published.
  void discard() noexcept;

 private:
  friend class Producer;
  friend struct detail::Access;
  Slot(std::shared_ptr<detail::ProducerState> producer, std::uint32_t index);
  [[nodiscard]] detail::ProducerState& producer() const;

  std::shared_ptr<detail::ProducerState> producer_;
  std::uint32_t index_;
  mutable bool is_filled_ = false;
};

/// A message that a consumer holds. The destructor releases it on the receiving stream, which must still
/// exist. For one thread at a time.
class CUEV_API Message {
 public:
  Message(Message&& other) noexcept = default;
  Message& operator=(Message&& other) noexcept;
  ~Message();

  /// The page-aligned memory, for the stream or thread that received it. On a GPU this starts CUDA.
  [[nodiscard]] const void* data() const;

  /// Where the memory lies in the channel's buffer.
  [[nodiscard]] std::size_t offset() const;

  /// Host memory that any thread can read at once, until `release`.
  [[nodiscard]] std::span<const std::byte> metadata() const;

  /// How many bytes were published.
  [[nodiscard]] std::size_t size() const { return bytes_; }

  /// The message's number in the channel, from 1.
  [[nodiscard]] Ticket ticket() const { return ticket_; }

  /// Gives the slot back, once the work now on `stream` is done and, in a queue, earlier messages are
  /// released. Never waits.
  void release(StreamOrHost stream);

 private:
  friend class detail::ConsumerState;
  friend struct detail::Access;
  Message() = default;
  [[nodiscard]] detail::ConsumerState& consumer() const;

  std::shared_ptr<detail::ConsumerState> consumer_;
  Ticket ticket_{0};
  std::size_t bytes_ = 0;
  std::span<const std::byte> metadata_;
  std::uint32_t index_ = 0;
};

/// The sending end of a channel. It stays in the process that made it. Every call is thread-safe.
class CUEV_API Producer {
 public:
  Producer(Producer&& other) noexcept = default;
  Producer& operator=(Producer&& other) noexcept;

  /// Closes it; or abandons it, if an exception is unwinding the stack.
  ~Producer();

  /// Takes the next slot. The thread waits until every consumer has released it, and `stream` until their
  /// reads are done. Throws `Closed` or `PeerLost` if there have been consumers and none is left.
  /// In `latest` mode it needs no consumer, and waits only for this producer's own unfinished messages.
  /// If this thread itself holds every slot, a call with no timeout throws `LimitExceeded` after 10 s.
  [[nodiscard]] Slot acquire(StreamOrHost stream, Timeout timeout = {}) const;

  /// The same, but none where the thread would have to wait. After a consumer has joined, either call asks
  /// the daemon once, and this one gives it a second.
  [[nodiscard]] std::optional<Slot> try_acquire(StreamOrHost stream) const;

  /// Waits until the channel has at least `count` consumers.
  void wait_for_consumers(std::size_t count, Timeout timeout = {}) const;

  /// Waits until every consumer, and at least one, has received all that has been published. Throws what
  /// `acquire` would if the last consumer leaves before that.
  void wait_for_delivery(Timeout timeout = {}) const;

  /// As those of `Channel`.
  void synchronize(Ticket ticket, Timeout timeout = {}) const;
  Subscription on_broken(std::function<void(const PeerLost&)> callback) const;

  /// Ends the stream without blocking: consumers get what was published, and then `EndOfStream`.
  void close() noexcept;

  /// The same, but they then get `PeerLost`, as they do if the process exits with the producer open.
  /// Their errors include the first 52 bytes of `cause`.
  void abandon() noexcept;
  void abandon(std::string_view cause) noexcept;

 private:
  friend class Channel;
  friend class Waitable;
  friend struct detail::Access;
  explicit Producer(std::shared_ptr<detail::ProducerState> state);
  [[nodiscard]] detail::ProducerState& state() const;

  std::shared_ptr<detail::ProducerState> state_;
  int exceptions_at_start_;
};

/// A receiving end of a channel. It stays in the process that made it. Every call is thread-safe.
class CUEV_API Consumer {
 public:
  Consumer(Consumer&& other) noexcept = default;
  Consumer& operator=(Consumer&& other) noexcept;
  ~Consumer();

  /// Takes the next message. The thread waits until it is published, and `stream` until its data is there.
  /// After the last one it throws `EndOfStream`, or `PeerLost` if the producer did not close. If the producer
  /// dies while `stream` waits, the work behind that is held back, as in `SharedEvent::block`.
  /// In `latest` mode the thread waits for a complete message that is newer than its last, and for room to
  /// hold it; where it holds one itself and only a release would make room, it throws `LimitExceeded`
  /// instead. In a queue, with no timeout, it does so after 10 s if this thread's own messages take every
  /// slot.
  [[nodiscard]] Message receive(StreamOrHost stream, Timeout timeout = {}) const;

  /// The same, but none where the thread would have to wait. In `latest` mode, after a consumer has joined,
  /// either call asks the daemon once, and this one gives it a second.
  [[nodiscard]] std::optional<Message> try_receive(StreamOrHost stream) const;

  /// As those of `Channel`.
  void synchronize(Ticket ticket, Timeout timeout = {}) const;
  Subscription on_broken(std::function<void(const PeerLost&)> callback) const;

  /// Leaves without blocking. Its messages stay good until they are released, and the producer goes on with
  /// the other slots.
  void close() noexcept;

 private:
  friend class Channel;
  friend class Waitable;
  friend struct detail::Access;
  explicit Consumer(std::shared_ptr<detail::ConsumerState> state);
  [[nodiscard]] detail::ConsumerState& state() const;

  std::shared_ptr<detail::ConsumerState> state_;
};

/// A ring of slots in one shared buffer, with one producer and up to 64 consumers, each of which gets every
/// message, or the latest. Any process that holds the channel can take either part. Every call is
/// thread-safe.
class CUEV_API Channel {
 public:
  Channel(Channel&& other) noexcept;
  Channel& operator=(Channel&& other) noexcept;
  ~Channel();

  /// Becomes the producer. Throws `AlreadyExists` if the channel has ever had one.
  [[nodiscard]] Producer producer() const;

  /// Joins as a consumer. The first gets every message, and so does one whose `open_channel` was waiting for
  /// the name. One that finds no other starts with the oldest that nobody has received, and any other with
  /// the next to be published. In `latest` mode each starts with the newest.
  [[nodiscard]] Consumer consumer() const;

  /// Waits until a message's data is complete. Throws `PeerLost` if it never will be.
  void synchronize(Ticket ticket, Timeout timeout = {}) const;

  /// As `SharedEvent::on_broken`: the producer died with a message's data unfinished.
  Subscription on_broken(std::function<void(const PeerLost&)> callback) const;

  /// The ticket of the newest message.
  [[nodiscard]] Ticket published() const;

  /// The memory of the slots. `pin` a host buffer before streams copy to or from it.
  [[nodiscard]] std::shared_ptr<const SharedBuffer> buffer() const;

  /// The name that the channel was created with.
  [[nodiscard]] const std::string& name() const;

  /// What it was created with.
  [[nodiscard]] std::size_t slots() const;
  [[nodiscard]] std::size_t slot_bytes() const;
  [[nodiscard]] EventKind kind() const;
  [[nodiscard]] ChannelMode mode() const;

  /// A token that keeps the channel, but not its name, until first opened or for 10 minutes.
  [[nodiscard]] Token share() const;

  /// Lets go of the channel without blocking. Its producer and consumers carry on.
  void close() noexcept;

 private:
  friend class Client;
  friend struct detail::Access;
  explicit Channel(std::shared_ptr<detail::OpenChannel> channel);

  std::unique_ptr<detail::ForkAwareHandle<detail::OpenChannel>> handle_;
};

}  // namespace cuev
