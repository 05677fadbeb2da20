#pragma once

#include <memory>

#include <cuev/event.hpp>

namespace cuev {

namespace detail {
class EventShelves;

struct CUEV_API ReturnToPool {
  void operator()(const Event* event) const noexcept;
};
}  // namespace detail

/// An event on loan from an `EventPool`. Dropping it gives the event back, or destroys it if the pool has
/// gone.
using PooledEvent = std::unique_ptr<const Event, detail::ReturnToPool>;

/// Keeps used events, for each GPU, so that they need not be created again. Every call is thread-safe.
class CUEV_API EventPool {
 public:
  /// A pool whose events all have `flags`. Does not start CUDA.
  explicit EventPool(EventFlags flags = {});
  EventPool(const EventPool&) = delete;
  EventPool& operator=(const EventPool&) = delete;
  ~EventPool();

  /// An event in the primary context of `device`. It counts as unrecorded, whatever it was last used for.
  [[nodiscard]] PooledEvent get(const Device& device);

  /// Destroys the events that are not on loan.
  void empty_cache();

 private:
  std::unique_ptr<detail::EventShelves> shelves_;
};

}  // namespace cuev
