#include "client/local/event_free_list.hpp"

#include <utility>

namespace cuev::detail {

struct EventFreeList::PoolEntry : Event {
  PoolEntry(EventOptions options, std::shared_ptr<EventFreeList> home)
      : Event(options), list(std::move(home)) {}

  std::shared_ptr<EventFreeList> list;
  mutable const PoolEntry* next_idle = nullptr;
};

PooledEvent EventFreeList::take() {
  context_.refuse_if_inherited();
  {
    const std::lock_guard lock(mutex_);
    if (idle_ != nullptr) return PooledEvent(std::exchange(idle_, idle_->next_idle));
  }
  auto entry = std::make_unique<PoolEntry>(options_, shared_from_this());
  entry->create_in(context_);
  return PooledEvent(entry.release());
}

void EventFreeList::give_back(const Event* event) noexcept {
  const auto* returned = static_cast<const PoolEntry*>(event);
  EventFreeList& list = *returned->list;
  if (list.context_.is_inherited()) return;
  std::unique_ptr<const PoolEntry> entry(returned);
  entry->forget_records();
  const std::lock_guard lock(list.mutex_);
  // Any other context may be destroyed by its owner, who cannot know of events kept here.
  if (list.closed_ || !list.context_.is_primary()) return;
  entry->next_idle = list.idle_;
  list.idle_ = entry.release();
}

void EventFreeList::empty() noexcept {
  if (context_.is_inherited()) return;
  std::unique_lock lock(mutex_);
  const PoolEntry* entry = std::exchange(idle_, nullptr);
  lock.unlock();
  while (entry != nullptr) delete std::exchange(entry, entry->next_idle);
}

void EventFreeList::close() noexcept {
  if (context_.is_inherited()) return;
  std::unique_lock lock(mutex_);
  closed_ = true;
  lock.unlock();
  empty();
}

EventPoolState::~EventPoolState() {
  for (const auto& list : lists_) list->close();
}

// A device reset leaves a free list of dead events behind, and the next life of the context gets a new one.
PooledEvent EventPoolState::take(const Device& device) {
  for (const auto& list : lists_) {
    const GpuContext& context = list->context();
    if (context.is_primary() && context.device() == device && context.is_alive()) return list->take();
  }
  return take(GpuContext::primary_of(device));
}

PooledEvent EventPoolState::take(const GpuContext& context) {
  return lists_
      .find_or_add([&](const auto& list) { return &list->context() == &context; },
                   [&] { return std::make_shared<EventFreeList>(context, options_); })
      ->take();
}

void EventPoolState::empty() {
  for (const auto& list : lists_) list->empty();
}

}  // namespace cuev::detail
