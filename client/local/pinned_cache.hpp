#pragma once

#include <array>
#include <cuev/pinned_allocator.hpp>
#include <map>
#include <vector>

#include "client/base/spin_lock.hpp"
#include "client/gpu/gpu_context.hpp"
#include "client/local/event_free_list.hpp"

namespace cuev::detail {

// What a `PinnedAllocator` holds. A block goes from in use, through pending if streams use it, to cached.
// Driver calls that can be slow, and whatever is traced, happen outside the lock.
class PinnedCache : public std::pmr::memory_resource {
 public:
  static constexpr std::size_t kAlignment = 256;

  PinnedCache() = default;
  PinnedCache(const PinnedCache&) = delete;
  PinnedCache& operator=(const PinnedCache&) = delete;

  // Waits for the pending blocks' streams, so it is for the deferred deleter to run.
  ~PinnedCache() override;

  void* take(std::size_t bytes, std::size_t alignment);
  void record_stream(const void* address, CUstream stream);
  void give_back(void* address);
  void empty();
  PinnedStats stats();

  // Whether this is a child that was forked after the first allocation.
  [[nodiscard]] bool is_inherited() const {
    const GpuContext* context = first_context_.load(std::memory_order_acquire);
    return context != nullptr && context->is_inherited();
  }

 private:
  struct Use {
    CUstream stream;
    const GpuContext* context;
    CUcontext current;     // differs for the default stream of a green context
    PooledEvent end = {};  // recorded when the block is freed
  };

  struct Block {
    char* start;
    std::size_t bytes;
    const GpuContext* context;
    void* handed_out = nullptr;  // null unless in use
    std::vector<Use> uses = {};
    bool untracked = false;  // no event can tell when its last use ends, so it is never reused
  };

  struct SizeClass {
    std::vector<Block*> cached;
    std::vector<Block*> pending;
  };

  void* do_allocate(std::size_t bytes, std::size_t alignment) override;
  void do_deallocate(void* address, std::size_t /*bytes*/, std::size_t /*alignment*/) override {
    give_back(address);
  }
  [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override {
    return this == &other;
  }

  std::unique_lock<SpinLock> acquire();
  Block pin(std::size_t bytes);
  void forget_overlapped_locked(const Block& fresh, std::vector<Use>& spent);
  void* hand_out_locked(Block& block, std::size_t alignment);
  Block* holder_locked(const void* address);
  void record_events(Block& block) noexcept;
  void reclaim_locked(SizeClass& size_class, std::vector<Use>& spent);
  void reclaim_all();

  EventPoolState events_{{.blocking = true}};
  std::atomic<const GpuContext*> first_context_{nullptr};
  SpinLock mutex_;
  std::map<const char*, Block, std::greater<>> blocks_;
  std::array<SizeClass, 256> classes_;
  PinnedStats stats_;
};

}  // namespace cuev::detail
