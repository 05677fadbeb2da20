#include <cuev/pinned_allocator.hpp>

#include "client/local/pinned_cache.hpp"
#include "client/process/deferred_deleter.hpp"

namespace cuev {

PinnedAllocator::PinnedAllocator() : cache_(new detail::PinnedCache) {}

PinnedAllocator::~PinnedAllocator() {
  std::unique_ptr<detail::PinnedCache> cache(cache_->is_inherited() ? nullptr : cache_);
  try {
    detail::DeferredDeleter::get().dispose(std::move(cache), detail::DeferredDeleter::kAnyContext);
  } catch (const std::exception&) {
    return;  // out of memory, so the cache has been destroyed on this thread
  }
}

void* PinnedAllocator::allocate(std::size_t bytes) {
  return cache_->take(bytes, detail::PinnedCache::kAlignment);
}

void PinnedAllocator::record_stream(const void* address, Stream stream) {
  cache_->record_stream(address, stream.get());
}

void PinnedAllocator::deallocate(void* block) { cache_->give_back(block); }

void PinnedAllocator::empty_cache() { cache_->empty(); }

PinnedStats PinnedAllocator::stats() const { return cache_->stats(); }

std::pmr::memory_resource* PinnedAllocator::resource() noexcept { return cache_; }

}  // namespace cuev
