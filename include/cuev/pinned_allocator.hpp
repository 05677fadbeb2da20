#pragma once

#include <cstddef>
#include <cstdint>
#include <memory_resource>

#include <cuev/export.hpp>
#include <cuev/stream.hpp>

namespace cuev {

namespace detail {
class PinnedCache;
}

/// What a `PinnedAllocator` holds, counted in whole blocks, and what it has done.
struct PinnedStats {
  std::size_t in_use_bytes = 0;   ///< Allocated, and not yet freed.
  std::size_t pending_bytes = 0;  ///< Freed, but a stream or a graph may still use them.
  std::size_t cached_bytes = 0;   ///< Ready to be handed out again.
  std::size_t peak_bytes = 0;     ///< The most that the three have added up to.
  std::uint64_t hits = 0;         ///< Allocations that came from the cache.
  std::uint64_t misses = 0;       ///< Allocations that came from the driver.
};

/// Hands out pinned host memory that every GPU can copy from and to, and keeps freed blocks for reuse.
/// Every call is thread-safe.
class CUEV_API PinnedAllocator {
 public:
  /// Does not start CUDA; the first `allocate` does.
  PinnedAllocator();
  PinnedAllocator(const PinnedAllocator&) = delete;
  PinnedAllocator& operator=(const PinnedAllocator&) = delete;

  /// Does not block. Freed blocks go back to the driver once their streams are done. Others stay valid.
  ~PinnedAllocator();

  /// At least `bytes`, not zeroed, aligned to 256. Throws `LimitExceeded` if no more can be pinned.
  [[nodiscard]] void* allocate(std::size_t bytes);

  /// Notes that `stream` uses the block that holds `address`. The stream must outlast the block's
  /// `deallocate`.
  void record_stream(const void* address, Stream stream);

  /// Frees a block without blocking. It is reused only after the work now on its streams. Ignores null.
  void deallocate(void* block);

  /// Gives every block that is ready for reuse back to the driver, which may wait for the GPU.
  void empty_cache();

  /// The figures as of now.
  [[nodiscard]] PinnedStats stats() const;

  /// The same allocator for `std::pmr` containers. It takes any alignment, and throws `std::bad_alloc`.
  [[nodiscard]] std::pmr::memory_resource* resource() noexcept;

 private:
  detail::PinnedCache* cache_;  // owned, except in a forked child
};

}  // namespace cuev
