#include <cuev/pinned_allocator.hpp>

#include "client/local/pinned_cache.hpp"
#include "client/process.hpp"

namespace cuev {

// Making the process's state now lets an exit stop the deferred deleter before a static allocator hands it
// work.
PinnedAllocator::PinnedAllocator() : cache_(new detail::PinnedCache) { detail::Process::get(); }

PinnedAllocator::~PinnedAllocator() {
  std::unique_ptr<detail::PinnedCache> cache(cache_->is_inherited() ? nullptr : cache_);
  try {
    detail::Process::get().janitor().dispose(std::move(cache), detail::Janitor::kAnyContext);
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
