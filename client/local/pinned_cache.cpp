#include "client/local/pinned_cache.hpp"

#include <algorithm>
#include <bit>

#include "driver/gpus.hpp"
#include "support/format.hpp"

namespace cuev::detail {
namespace {

using driver::cuda;

constexpr std::size_t kLargestRequest = SIZE_MAX / 4;

// Four size classes for each doubling: with powers of two alone, up to half of the pinned memory would be
// waste. A class's size is a multiple of its step, and the smallest step is 512.
int step_bits(std::size_t bytes) { return 61 - std::countl_zero(bytes | 2048); }

std::size_t block_size(std::size_t bytes) {
  const int bits = step_bits(bytes);
  return (((std::max<std::size_t>(bytes, 1) - 1) >> bits) + 1) << bits;
}

std::size_t class_index(std::size_t block_bytes) {
  const int bits = step_bits(block_bytes);
  return 4 * static_cast<std::size_t>(bits - 9) + (block_bytes >> bits);
}

[[noreturn]] void throw_no_room(std::size_t bytes) {
  throw LimitExceeded(
      support::format("cannot pin {} more bytes of host memory; free other blocks, or ask for less", bytes));
}

[[noreturn]] void throw_not_in_use(const char* call, const void* address) {
  throw InvalidArgument(support::format(
      "{} got {}, which this PinnedAllocator has not handed out, or has been given back already", call,
      address));
}

// An event that fails, as after a fault on its GPU, proves nothing about its stream.
bool is_complete(const Event& event) {
  try {
    return event.query();
  } catch (const CudaError&) {
    return false;
  }
}

}  // namespace

PinnedCache::~PinnedCache() {
  try {
    for (const auto& [start, block] : blocks_) {
      for (const Use& use : block.uses) {
        const driver::RelaxedCaptureScope relaxed;
        if (use.end && use.context->is_alive()) use.end->synchronize();
      }
    }
    empty();
  } catch (const std::exception&) {
    return;  // the context has failed, and its memory goes with it
  }
}

std::unique_lock<SpinLock> PinnedCache::acquire() {
  if (is_inherited()) driver::throw_forked();
  return std::unique_lock(mutex_);
}

void* PinnedCache::do_allocate(std::size_t bytes, std::size_t alignment) {
  try {
    return take(bytes, alignment);
  } catch (const LimitExceeded&) {
    throw std::bad_alloc();
  }
}

void* PinnedCache::take(std::size_t bytes, std::size_t alignment) {
  if (bytes > kLargestRequest || alignment > kLargestRequest) throw_no_room(bytes);
  const std::size_t size = block_size(alignment > kAlignment ? bytes + alignment : bytes);
  std::vector<Use> spent;
  auto lock = acquire();
  SizeClass& size_class = classes_[class_index(size)];
  if (size_class.cached.empty()) reclaim_locked(size_class, spent);
  while (!size_class.cached.empty()) {
    Block& block = *size_class.cached.back();
    size_class.cached.pop_back();
    stats_.cached_bytes -= size;
    if (!block.context->is_alive()) {
      blocks_.erase(blocks_.find(block.start));  // a device reset has freed it
      continue;
    }
    ++stats_.hits;
    return hand_out_locked(block, alignment);
  }

  lock.unlock();
  Block fresh = pin(size);
  lock.lock();
  ++stats_.misses;
  forget_overlapped_locked(fresh, spent);
  void* address = hand_out_locked(blocks_.emplace(fresh.start, std::move(fresh)).first->second, alignment);
  stats_.peak_bytes =
      std::max(stats_.peak_bytes, stats_.in_use_bytes + stats_.pending_bytes + stats_.cached_bytes);
  return address;
}

// The memory goes with the context that pinned it, so that must be a primary one.
PinnedCache::Block PinnedCache::pin(std::size_t bytes) {
  const GpuContext& context = GpuContext::of(driver::lasting_primary(driver::likeliest_gpu()));
  const driver::ContextScope scope(context.get());
  const driver::RelaxedCaptureScope relaxed;
  if (first_context_ == nullptr) first_context_ = &context;
  void* memory = nullptr;
  const auto try_to_pin = [&] {
    return cuda().host_alloc.unchecked(&memory, bytes, CU_MEMHOSTALLOC_PORTABLE);
  };
  CUresult result = try_to_pin();
  if (result == CUDA_ERROR_OUT_OF_MEMORY) {
    empty();
    result = try_to_pin();
  }
  if (result == CUDA_ERROR_OUT_OF_MEMORY || result == CUDA_ERROR_INVALID_VALUE) throw_no_room(bytes);
  cuda().host_alloc.check(result);
  return {static_cast<char*>(memory), bytes, &context};
}

// The driver gives out the addresses of blocks that a device reset has freed.
void PinnedCache::forget_overlapped_locked(const Block& fresh, std::vector<Use>& spent) {
  for (auto found = blocks_.upper_bound(fresh.start + fresh.bytes); found != blocks_.end();
       found = blocks_.erase(found)) {
    Block& stale = found->second;
    if (std::less_equal<>{}(stale.start + stale.bytes, fresh.start)) return;
    SizeClass& size_class = classes_[class_index(stale.bytes)];
    std::erase(size_class.pending, &stale);
    const bool was_cached = std::erase(size_class.cached, &stale) > 0;
    (was_cached                    ? stats_.cached_bytes
     : stale.handed_out != nullptr ? stats_.in_use_bytes
                                   : stats_.pending_bytes) -= stale.bytes;
    std::move(stale.uses.begin(), stale.uses.end(), std::back_inserter(spent));
  }
}

void* PinnedCache::hand_out_locked(Block& block, std::size_t alignment) {
  stats_.in_use_bytes += block.bytes;
  const std::size_t padding = -reinterpret_cast<std::uintptr_t>(block.start) & (alignment - 1);
  return block.handed_out = block.start + padding;
}

PinnedCache::Block* PinnedCache::holder_locked(const void* address) {
  const auto* byte = static_cast<const char*>(address);
  const auto found = blocks_.lower_bound(byte);
  if (found == blocks_.end()) return nullptr;
  Block& block = found->second;
  return block.handed_out != nullptr && std::less<>{}(byte, block.start + block.bytes) ? &block : nullptr;
}

void PinnedCache::record_stream(const void* address, CUstream stream) {
  const GpuContext& context = GpuContext::of_stream(stream);
  CUcontext current = driver::is_default(stream) ? driver::current_context() : nullptr;
  if (current == nullptr) current = context.get();
  const driver::ContextScope scope(current);
  const bool capturing = driver::is_capturing(stream);
  // The block may be freed on another thread. The legacy stream waits for every thread's own default stream.
  if (driver::is_default(stream)) stream = nullptr;

  const auto lock = acquire();
  Block* block = holder_locked(address);
  if (block == nullptr) throw_not_in_use("record_stream", address);
  if (capturing) block->untracked = true;
  const auto is_same = [&](const Use& use) {
    return use.stream == stream && use.context == &context && use.current == current;
  };
  if (std::none_of(block->uses.begin(), block->uses.end(), is_same))
    block->uses.push_back({stream, &context, current});
}

void PinnedCache::give_back(void* address) {
  if (address == nullptr || is_inherited()) return;
  auto lock = acquire();
  Block* block = holder_locked(address);
  if (block == nullptr || block->handed_out != address) throw_not_in_use("deallocate", address);
  block->handed_out = nullptr;
  stats_.in_use_bytes -= block->bytes;
  SizeClass& size_class = classes_[class_index(block->bytes)];
  if (block->uses.empty()) {
    stats_.cached_bytes += block->bytes;
    return size_class.cached.push_back(block);
  }

  stats_.pending_bytes += block->bytes;
  lock.unlock();  // the block is on no list, so no other thread touches it
  record_events(*block);
  lock.lock();
  if (!block->untracked) size_class.pending.push_back(block);
}

// The events are recorded now, and not in `record_stream`, so that it can come before or after the copy.
void PinnedCache::record_events(Block& block) noexcept {
  try {
    for (Use& use : block.uses) {
      if (block.untracked || !use.context->is_alive()) continue;
      const driver::ContextScope scope(use.current);
      block.untracked = driver::is_capturing(use.stream);
      if (!block.untracked) (use.end = events_.take(*use.context))->record(use.stream);
    }
  } catch (const std::exception&) {
    block.untracked = true;
  }
  if (block.untracked) block.uses.clear();
}

// Giving an event back may destroy it, which is traced, so the caller drops `spent` after the lock.
void PinnedCache::reclaim_locked(SizeClass& size_class, std::vector<Use>& spent) {
  if (size_class.pending.empty()) return;
  size_class.cached.reserve(size_class.cached.size() + size_class.pending.size());
  const driver::RelaxedCaptureScope relaxed;
  std::erase_if(size_class.pending, [&](Block* block) {
    const auto is_over = [](const Use& use) { return !use.context->is_alive() || is_complete(*use.end); };
    if (!std::all_of(block->uses.begin(), block->uses.end(), is_over)) return false;
    std::move(block->uses.begin(), block->uses.end(), std::back_inserter(spent));
    block->uses.clear();
    size_class.cached.push_back(block);
    stats_.pending_bytes -= block->bytes;
    stats_.cached_bytes += block->bytes;
    return true;
  });
}

void PinnedCache::reclaim_all() {
  std::vector<Use> spent;
  const auto lock = acquire();
  for (SizeClass& size_class : classes_) reclaim_locked(size_class, spent);
}

void PinnedCache::empty() {
  reclaim_all();
  std::vector<Block> unwanted;
  {
    const auto lock = acquire();
    for (SizeClass& size_class : classes_) {
      for (; !size_class.cached.empty(); size_class.cached.pop_back()) {
        unwanted.push_back(std::move(blocks_.extract(size_class.cached.back()->start).mapped()));
        stats_.cached_bytes -= unwanted.back().bytes;
      }
    }
  }
  for (const Block& block : unwanted) {
    driver::clean_up_in(block.context->get(), block.context->id(),
                        [&](const driver::Api& api) { api.host_free.unchecked(block.start); });
  }
  events_.empty();
}

PinnedStats PinnedCache::stats() {
  reclaim_all();
  const auto lock = acquire();
  return stats_;
}

}  // namespace cuev::detail
