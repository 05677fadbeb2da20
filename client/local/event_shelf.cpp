#include "client/local/event_shelf.hpp"

#include <utility>

namespace cuev::detail {

struct EventShelf::Stock : Event {
  Stock(EventOptions options, std::shared_ptr<EventShelf> home) : Event(options), shelf(std::move(home)) {}

  std::shared_ptr<EventShelf> shelf;
  mutable const Stock* next_idle = nullptr;
};

PooledEvent EventShelf::take() {
  context_.refuse_if_inherited();
  {
    const std::lock_guard lock(mutex_);
    if (idle_ != nullptr) return PooledEvent(std::exchange(idle_, idle_->next_idle));
  }
  auto stock = std::make_unique<Stock>(options_, shared_from_this());
  stock->create_in(context_);
  return PooledEvent(stock.release());
}

void EventShelf::give_back(const Event* event) noexcept {
  const auto* returned = static_cast<const Stock*>(event);
  EventShelf& shelf = *returned->shelf;
  if (shelf.context_.is_inherited()) return;
  std::unique_ptr<const Stock> stock(returned);
  stock->forget_records();
  const std::lock_guard lock(shelf.mutex_);
  // Any other context may be destroyed by its owner, who cannot know of events kept here.
  if (shelf.closed_ || !shelf.context_.is_primary()) return;
  stock->next_idle = shelf.idle_;
  shelf.idle_ = stock.release();
}

void EventShelf::empty() noexcept {
  if (context_.is_inherited()) return;
  std::unique_lock lock(mutex_);
  const Stock* stock = std::exchange(idle_, nullptr);
  lock.unlock();
  while (stock != nullptr) delete std::exchange(stock, stock->next_idle);
}

void EventShelf::close() noexcept {
  if (context_.is_inherited()) return;
  std::unique_lock lock(mutex_);
  closed_ = true;
  lock.unlock();
  empty();
}

EventShelves::~EventShelves() {
  for (EventShelf* shelf = newest_; shelf != nullptr; shelf = shelf->older_.get()) shelf->close();
}

// A device reset leaves a shelf of dead events behind, and the next life of the context gets a new one.
PooledEvent EventShelves::take(const Device& device) {
  for (EventShelf* shelf = newest_; shelf != nullptr; shelf = shelf->older_.get()) {
    const GpuContext& context = shelf->context();
    if (context.is_primary() && context.device() == device && context.is_alive()) return shelf->take();
  }
  return take(GpuContext::primary_of(device));
}

PooledEvent EventShelves::take(const GpuContext& context) {
  const auto find = [&] {
    EventShelf* shelf = newest_;
    while (shelf != nullptr && &shelf->context() != &context) shelf = shelf->older_.get();
    return shelf;
  };
  if (find() == nullptr) {
    const std::lock_guard lock(adding_);
    if (find() == nullptr) {
      auto shelf = std::make_shared<EventShelf>(context, options_);
      shelf->older_ = std::exchange(owned_, shelf);
      newest_ = shelf.get();
    }
  }
  return find()->take();
}

void EventShelves::empty() {
  for (EventShelf* shelf = newest_; shelf != nullptr; shelf = shelf->older_.get()) shelf->empty();
}

}  // namespace cuev::detail
