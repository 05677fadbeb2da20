#include <cuev/queue.hpp>

#include "client/connection/fork_aware_handle.hpp"
#include "client/event/monitor/broken_wait_monitor.hpp"
#include "client/queue/open_queue.hpp"

namespace cuev {
namespace {

using QueueHandle = detail::ForkAwareHandle<detail::OpenQueue>;

detail::Backoff sleeping_for(Timeout timeout) { return {timeout, WaitPolicy::sleep}; }

}  // namespace

QueueItem::QueueItem(std::shared_ptr<detail::OpenQueue> queue, std::unique_ptr<detail::ClaimedItem> item)
    : queue_(std::move(queue)), item_(std::move(item)) {}
QueueItem::QueueItem(QueueItem&& other) noexcept = default;
QueueItem::~QueueItem() { let_go(); }

QueueItem& QueueItem::operator=(QueueItem&& other) noexcept {
  if (this == &other) return *this;
  let_go();
  queue_ = std::move(other.queue_);
  item_ = std::move(other.item_);
  return *this;
}

// A forked child's copy is the parent's to release. The child never destroys the parent's opening either.
void QueueItem::let_go() noexcept {
  if (item_ && item_->generation.is_inherited()) {
    support::leak_on_purpose(item_.release());
    support::leak_on_purpose(new (std::nothrow) auto(std::move(queue_)));
  }
  item_.reset();
  queue_.reset();
}

detail::ClaimedItem& QueueItem::claimed() const {
  auto& item = detail::unless_moved_from(item_, "this item has been released, or moved from");
  if (item.generation.is_inherited())
    throw Closed("this item came through a fork, and stays with the parent");
  return item;
}

std::size_t QueueItem::parts() const { return claimed().node.parts; }

QueuePart QueueItem::part(std::size_t index) const { return claimed().segment->part(claimed().node, index); }

std::optional<Device> QueueItem::device() const { return claimed().segment->device(); }

void QueueItem::copy(std::span<const QueueTarget> targets, Stream stream) {
  detail::ClaimedItem& item = claimed();
  detail::public_call([&] { queue_->copier().copy(item, targets, stream.get()); });
}

void QueueItem::release(StreamOrHost stream) {
  detail::ClaimedItem& item = claimed();
  if (!stream.is_host())
    detail::public_call([&] { queue_->copier().mark_reads(item, stream.stream().get()); });
  let_go();
}

Queue::Queue(std::shared_ptr<detail::OpenQueue> queue)
    : handle_(std::make_unique<QueueHandle>(std::move(queue))),
      exceptions_at_start_(std::uncaught_exceptions()) {}
Queue::Queue(Queue&& other) noexcept = default;
Queue& Queue::operator=(Queue&& other) noexcept = default;

Queue::~Queue() {
  if (std::uncaught_exceptions() > exceptions_at_start_) abandon("an exception");
}

void Queue::put(std::span<const QueuePart> parts, Stream stream, Timeout timeout) const {
  auto& queue = QueueHandle::of(handle_).usable(timeout);
  if (!detail::public_call(
          [&] { return queue.producer().put(parts, stream.get(), sleeping_for(timeout), true); }))
    queue.core().throw_timeout(detail::QueueCore::Side::producer, timeout);
}

bool Queue::try_put(std::span<const QueuePart> parts, Stream stream) const {
  auto& queue = QueueHandle::of(handle_).usable();
  return detail::public_call([&] {
    return queue.producer().put(parts, stream.get(), sleeping_for(std::chrono::seconds(0)), false);
  });
}

std::optional<QueueItem> Queue::take(QueueCall call, Timeout timeout, bool throws_on_timeout) const {
  auto& queue = QueueHandle::of(handle_).usable(timeout);
  detail::QueueConsumer::Item item;
  if (!detail::public_call([&] { return queue.get(call, sleeping_for(timeout), item); }) && throws_on_timeout)
    queue.core().throw_timeout(detail::QueueCore::Side::consumer, timeout);
  return item ? std::optional(QueueItem(queue.shared_from_this(), std::move(item))) : std::nullopt;
}

QueueItem Queue::get(Timeout timeout) const { return *take(QueueCall::get, timeout, true); }

std::optional<QueueItem> Queue::next(Timeout timeout) const { return take(QueueCall::next, timeout, true); }

std::optional<QueueItem> Queue::try_get() const {
  auto& queue = QueueHandle::of(handle_).usable();
  auto item = queue.try_get();
  return item ? std::optional(QueueItem(queue.shared_from_this(), std::move(item))) : std::nullopt;
}

std::vector<QueueItem> Queue::get_many(std::size_t most, Timeout timeout) const {
  if (most == 0) throw InvalidArgument("get_many must be allowed at least 1 item");
  std::vector<QueueItem> items;
  try {
    for (auto item = take(QueueCall::get, timeout, false); item;
         item = items.size() < most ? try_get() : std::nullopt)
      items.push_back(std::move(*item));
  } catch (const Error&) {
    if (items.empty()) throw;  // otherwise the next call meets it again, and these are not lost
  } catch (...) {              // from an interrupt check
    for (; !items.empty(); items.pop_back())
      items.back().queue_->consumer().put_back(std::move(items.back().item_));
    throw;
  }
  return items;
}

void Queue::finish() const { QueueHandle::of(handle_).usable().finish(); }

void Queue::flush(Timeout timeout) const {
  if (auto* queue = QueueHandle::of(handle_).if_ours()) queue->producer().flush(sleeping_for(timeout));
}

std::size_t Queue::size() const {
  auto& queue = QueueHandle::of(handle_).usable();
  queue.require_open();
  return queue.core().state().size() + queue.consumer().items_put_back();
}

std::size_t Queue::max_items() const {
  return QueueHandle::of(handle_).usable().core().state().header().max_items;
}

std::size_t Queue::memory_bytes() const {
  return QueueHandle::of(handle_).usable().core().state().header().segment_bytes;
}

const std::string& Queue::name() const { return QueueHandle::of(handle_).info().name(); }

Token Queue::share() const { return QueueHandle::of(handle_).usable().share(); }

void Queue::close() noexcept {
  if (handle_) handle_->close();
}

void Queue::abandon(std::string_view cause) noexcept {
  if (auto* queue = handle_ ? handle_->if_ours() : nullptr) queue->close(cause);
  close();
}

}  // namespace cuev
