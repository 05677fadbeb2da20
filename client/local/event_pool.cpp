#include <cuev/event_pool.hpp>

#include "client/local/event_shelf.hpp"

namespace cuev {

void PooledEvent::GiveBack::operator()(const Event* event) const noexcept {
  detail::EventShelf::give_back(event);
}

// An event checks the options now, rather than at the first `get`.
EventPool::EventPool(EventOptions options)
    : shelves_(std::make_unique<detail::EventShelves>(Event(options).options())) {}

EventPool::~EventPool() = default;

PooledEvent EventPool::get(const Device& device) { return shelves_->take(device); }

void EventPool::empty_cache() { shelves_->empty(); }

}  // namespace cuev
