#pragma once

#include <cuev/event_pool.hpp>
#include <mutex>

#include "client/base/spin_lock.hpp"
#include "client/gpu/gpu_context.hpp"
#include "support/grow_only_list.hpp"

namespace cuev::detail {

// A pool's idle events of one context. Every event that it has made keeps it alive.
class EventFreeList : public std::enable_shared_from_this<EventFreeList> {
 public:
  EventFreeList(const GpuContext& context, EventOptions options) : context_(context), options_(options) {}

  [[nodiscard]] const GpuContext& context() const { return context_; }

  PooledEvent take();
  static void give_back(const Event* event) noexcept;

  // Destroys the idle events.
  void empty() noexcept;

  // The same, and from now on events are destroyed as they come back.
  void close() noexcept;

 private:
  struct PoolEntry;

  const GpuContext& context_;
  EventOptions options_;
  SpinLock mutex_;
  const PoolEntry* idle_ = nullptr;  // linked through the events, so that giving one back allocates nothing
  bool closed_ = false;
};

// A pool's free lists, one for each context.
class EventPoolState {
 public:
  explicit EventPoolState(EventOptions options) : options_(options) {}
  EventPoolState(const EventPoolState&) = delete;
  EventPoolState& operator=(const EventPoolState&) = delete;
  ~EventPoolState();

  PooledEvent take(const Device& device);
  PooledEvent take(const GpuContext& context);
  void empty();

 private:
  EventOptions options_;
  support::GrowOnlyList<std::shared_ptr<EventFreeList>> lists_;
};

}  // namespace cuev::detail
