#pragma once

#include <memory>

#include <cuev/event.hpp>

namespace cuev {

namespace detail {
class EventPoolState;
}

/// An event on loan from an `EventPool`. Dropping it gives the event back, or destroys it if the pool has
/// gone.
class CUEV_API PooledEvent {
 public:
  /// Holds no event, as a moved-from one does.
  PooledEvent() = default;

  const Event& operator*() const noexcept { return *event_; }
  const Event* operator->() const noexcept { return event_.get(); }
  explicit operator bool() const noexcept { return event_ != nullptr; }

  /// Gives the event back now.
  void reset() noexcept { event_.reset(); }

 private:
  friend class detail::EventFreeList;
  struct GiveBack {
    void operator()(const Event* event) const noexcept;
  };

  explicit PooledEvent(const Event* event) : event_(event) {}

  std::unique_ptr<const Event, GiveBack> event_;
};

/// Keeps used events, for each GPU, so that they need not be created again. Every call is thread-safe.
class CUEV_API EventPool {
 public:
  /// A pool whose events all have `options`. Does not start CUDA.
  explicit EventPool(EventOptions options = {});
  EventPool(const EventPool&) = delete;
  EventPool& operator=(const EventPool&) = delete;
  ~EventPool();

  /// An event in the primary context of `device`. It counts as unrecorded, whatever it was last used for,
  /// until its raw handle is taken: from then on it shows what CUDA remembers.
  [[nodiscard]] PooledEvent get(const Device& device);

  /// Destroys the events that are not on loan.
  void empty_cache();

 private:
  std::unique_ptr<detail::EventPoolState> state_;
};

}  // namespace cuev
