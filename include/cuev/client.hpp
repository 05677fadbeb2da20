#pragma once

#include <chrono>
#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include <cuev/channel.hpp>
#include <cuev/queue.hpp>
#include <cuev/shared_buffer.hpp>
#include <cuev/shared_event.hpp>

namespace cuev {

namespace detail {
struct Access;
struct Endpoint;
}  // namespace detail

/// How long connecting and opening wait unless told otherwise.
inline constexpr Timeout default_timeout = std::chrono::seconds(30);

/// Options of `Client::connect`.
struct ConnectOptions {
  std::string socket = {};            ///< Empty: `$CUEV_SOCKET`, else the user's default socket.
  Timeout timeout = default_timeout;  ///< Bounds connecting, and every later request to the daemon.
};

/// Options of `create_event` and `create_counter`.
struct SharedEventOptions {
  bool recorder = false;  ///< Count as a recorder from now, and not from the first record.
  bool keep = false;      ///< Keep the event and its name until `remove`.
  bool exist_ok = false;  ///< If the name exists with the same kind and GPU, open it.
  bool timing = false;    ///< Stamp each record, for `elapsed_time`. On a stream that launches a kernel.
};

/// Options of `create_buffer`.
struct BufferOptions {
  bool keep = false;      ///< Keep the buffer and its name until `remove`.
  bool exist_ok = false;  ///< If the name exists with the same size and device, open it.
};

/// Options of `create_channel`.
struct ChannelOptions {
  std::size_t slots = 4;              ///< How many messages can be under way.
  std::size_t metadata_bytes = 1024;  ///< The most that one message can carry.
  EventKind kind =
      EventKind::counter;  ///< `ipc` events are on the buffer's GPU, else on `Device::current()`.
  ChannelMode mode = ChannelMode::queue;
  bool keep = false;  ///< It stays, with its messages, when nobody holds it, until `remove`.
};

/// Options of `create_queue`. A limit that is 0 here is left as others who have the queue state it.
struct QueueOptions {
  std::size_t max_items = 0;            ///< With none stated, any number.
  std::size_t max_bytes = 0;            ///< Of shared memory. With neither limit stated, 8 GiB.
  EventKind kind = EventKind::counter;  ///< Of the events that say when an item's GPU data is there.
};

/// Options of `open_event`.
struct OpenOptions {
  Timeout timeout = default_timeout;  ///< How long to wait for the name to appear.
  bool recorder = false;              ///< As in `SharedEventOptions`.
};

/// 1 to 200 bytes of UTF-8 with no control characters. With `std::nullopt` the daemon makes one up.
using OptionalName = std::optional<std::string_view>;

/// Creates and opens shared objects. Cheap to copy, thread-safe, and usable after `fork`.
/// The objects that it returns do not need it to stay alive.
class CUEV_API Client {
 public:
  /// Connects to the user's daemon, and starts one if nobody listens.
  static Client connect(const ConnectOptions& options = {});

  Client(const Client&) = default;
  Client& operator=(const Client&) = default;

  /// Creates an `ipc` event on `device`.
  [[nodiscard]] SharedEvent create_event(OptionalName name, const Device& device,
                                         SharedEventOptions options = {}) const;

  /// Creates an `ipc` event on `Device::current()`.
  [[nodiscard]] SharedEvent create_event(OptionalName name = {}, SharedEventOptions options = {}) const;

  /// Creates a `counter` event. Needs no GPU.
  [[nodiscard]] SharedEvent create_counter(OptionalName name = {}, SharedEventOptions options = {}) const;

  /// Opens an event of either kind, waiting for its name to appear. Throws `NotFound` if it does not.
  [[nodiscard]] SharedEvent open_event(std::string_view name, OpenOptions options = {}) const;
  [[nodiscard]] SharedEvent open_event(std::string_view name, Timeout timeout) const {
    return open_event(name, OpenOptions{.timeout = timeout});
  }

  /// Opens the event behind a token. Throws `NotFound` at once if it has gone.
  [[nodiscard]] SharedEvent open_event(const Token& token, OpenOptions options = {}) const;

  /// Creates a zeroed buffer in host memory, or on a GPU.
  [[nodiscard]] SharedBuffer create_buffer(OptionalName name, std::size_t bytes, Host /*host*/,
                                           BufferOptions options = {}) const;
  [[nodiscard]] SharedBuffer create_buffer(OptionalName name, std::size_t bytes, const Device& device,
                                           BufferOptions options = {}) const;

  /// Opens a buffer, waiting for its name to appear. Throws `NotFound` if it does not.
  [[nodiscard]] SharedBuffer open_buffer(std::string_view name, Timeout timeout = default_timeout) const;

  /// Opens the buffer behind a token. Throws `NotFound` at once if it has gone.
  [[nodiscard]] SharedBuffer open_buffer(const Token& token) const;

  /// Creates a channel whose slots are in host memory, or on a GPU.
  [[nodiscard]] Channel create_channel(OptionalName name, std::size_t slot_bytes, Host /*host*/,
                                       ChannelOptions options = {}) const;
  [[nodiscard]] Channel create_channel(OptionalName name, std::size_t slot_bytes, const Device& device,
                                       ChannelOptions options = {}) const;

  /// Creates a channel over an existing buffer, such as that of a channel whose ends have closed.
  [[nodiscard]] Channel create_channel(OptionalName name, std::size_t slot_bytes,
                                       std::shared_ptr<const SharedBuffer> buffer,
                                       ChannelOptions options = {}) const;

  /// Opens a channel, waiting for its name to appear. Throws `NotFound` if it does not.
  [[nodiscard]] Channel open_channel(std::string_view name, Timeout timeout = default_timeout) const;

  /// Opens the channel behind a token. Throws `NotFound` at once if it has gone.
  [[nodiscard]] Channel open_channel(const Token& token) const;

  /// Creates a queue, or opens the one that has the name. A named queue stays while it has a holder or an
  /// item.
  [[nodiscard]] Queue create_queue(OptionalName name = {}, QueueOptions options = {}) const;

  /// Opens a queue, waiting for its name to appear. Throws `NotFound` if it does not.
  [[nodiscard]] Queue open_queue(std::string_view name, Timeout timeout = default_timeout) const;

  /// Opens the queue behind a token. Throws `NotFound` at once if it has gone.
  [[nodiscard]] Queue open_queue(const Token& token) const;

  /// Frees a name, and ends `keep`. Processes that hold the object carry on with it.
  void remove(std::string_view name) const;

  /// The path of the daemon's socket.
  [[nodiscard]] const std::string& socket() const;

 private:
  friend struct detail::Access;
  explicit Client(std::shared_ptr<const detail::Endpoint> endpoint);

  std::shared_ptr<const detail::Endpoint> endpoint_;
};

}  // namespace cuev
