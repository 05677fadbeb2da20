#include <cuev/event_pool.hpp>

#include "client/local/event_shelf.hpp"

namespace cuev {

void detail::ReturnToPool::operator()(const Event* event) const noexcept { EventShelf::give_back(event); }

// An event checks the flags now, rather than at the first `get`.
EventPool::EventPool(EventFlags flags)
    : shelves_(std::make_unique<detail::EventShelves>(Event(flags).flags())) {}

EventPool::~EventPool() = default;

PooledEvent EventPool::get(const Device& device) { return shelves_->take(device); }

void EventPool::empty_cache() { shelves_->empty(); }

}  // namespace cuev
