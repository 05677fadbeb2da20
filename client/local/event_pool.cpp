#include <cuev/event_pool.hpp>

#include "client/local/event_free_list.hpp"

namespace cuev {

void PooledEvent::GiveBack::operator()(const Event* event) const noexcept {
  detail::EventFreeList::give_back(event);
}

// An event checks the options now, rather than at the first `get`.
EventPool::EventPool(EventOptions options)
    : state_(std::make_unique<detail::EventPoolState>(Event(options).options())) {}

EventPool::~EventPool() = default;

PooledEvent EventPool::get(const Device& device) { return state_->take(device); }

void EventPool::empty_cache() { state_->empty(); }

}  // namespace cuev
