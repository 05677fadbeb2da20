#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>

#include <cuev/device.hpp>
#include <cuev/token.hpp>

namespace cuev {

namespace detail {
struct Access;
class OpenBuffer;
class OpenChannel;
template <class Object>
class ForkAwareHandle;
}  // namespace detail

/// Named memory, on the host or a GPU, that several processes hold. It starts zeroed, outlives its maker and
/// leaves no file. Every call is thread-safe.
class CUEV_API SharedBuffer {
 public:
  SharedBuffer(SharedBuffer&& other) noexcept;
  SharedBuffer& operator=(SharedBuffer&& other) noexcept;
  ~SharedBuffer();

  /// The memory, mapped on first use and valid until `close`. For a GPU buffer this starts CUDA.
  [[nodiscard]] void* data() const;

  /// Registers a host buffer with CUDA for fast, asynchronous copies. Starts CUDA.
  void pin() const;

  /// The size in bytes.
  [[nodiscard]] std::size_t size() const;

  /// The name that the buffer was created with.
  [[nodiscard]] const std::string& name() const;

  /// The GPU; none for host memory.
  [[nodiscard]] std::optional<Device> device() const;

  /// A token that keeps the buffer, but not its name, until first opened or for 10 minutes.
  [[nodiscard]] Token share() const;

  /// Lets go of the buffer without blocking. A pinned or GPU buffer stays mapped for work already queued.
  void close() noexcept;

 private:
  friend class Client;
  friend struct detail::Access;
  friend class detail::OpenChannel;
  explicit SharedBuffer(std::shared_ptr<detail::OpenBuffer> buffer);

  std::unique_ptr<detail::ForkAwareHandle<detail::OpenBuffer>> handle_;
};

}  // namespace cuev
