#pragma once

#include <cuev/event_pool.hpp>
#include <mutex>

#include "client/local/gpu_context.hpp"
#include "client/spin_lock.hpp"

namespace cuev::detail {

// A pool's idle events of one context. Every event that it has made keeps it alive.
class EventShelf : public std::enable_shared_from_this<EventShelf> {
 public:
  EventShelf(const GpuContext& context, EventOptions options) : context_(context), options_(options) {}

  [[nodiscard]] const GpuContext& context() const { return context_; }

  PooledEvent take();
  static void give_back(const Event* event) noexcept;

  // Destroys the idle events.
  void empty() noexcept;

  // The same, and from now on events are destroyed as they come back.
  void close() noexcept;

 private:
  friend class EventShelves;
  struct Stock;

  const GpuContext& context_;
  EventOptions options_;
  SpinLock mutex_;
  const Stock* idle_ = nullptr;  // linked through the events, so that giving one back allocates nothing
  bool closed_ = false;
  std::shared_ptr<EventShelf> older_;
};

// A pool's shelves. The list only grows, so finding one takes no lock.
class EventShelves {
 public:
  explicit EventShelves(EventOptions options) : options_(options) {}
  EventShelves(const EventShelves&) = delete;
  EventShelves& operator=(const EventShelves&) = delete;
  ~EventShelves();

  PooledEvent take(const Device& device);
  PooledEvent take(const GpuContext& context);
  void empty();

 private:
  EventOptions options_;
  std::mutex adding_;
  std::shared_ptr<EventShelf> owned_;
  std::atomic<EventShelf*> newest_{nullptr};
};

}  // namespace cuev::detail
