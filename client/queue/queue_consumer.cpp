#include "client/queue/queue_consumer.hpp"

namespace cuev::detail {

// Only items up to `newest` count, which were all in their entries before this began. Or it could miss an
// item in an entry that it has passed, and yet find one that was put later.
QueueConsumer::Finding QueueConsumer::find_oldest(std::uint64_t newest,
                                                  std::span<const std::uint64_t> passed_over) {
  const proto::QueueState& state = core_.state();
  Finding oldest{.head = {.number = newest + 1}};
  for (std::uint32_t index = 0; index < entries_.size(); ++index) {
    KnownEntry& known = entries_[index];
    if (known.least_number >= oldest.head.number) continue;
    const proto::SegmentEntry& entry = state.entry(index);
    const std::uint64_t taken = entry.taken.load();
    const std::uint64_t buffer = taken < entry.published.load() ? entry.buffer.load() : 0;
    if (buffer != 0 && (!known.segment || known.segment->buffer() != buffer))
      return {Finding::What::unopened_segment, index, buffer};
    const auto head = buffer != 0 ? state.head_of(index, buffer, known.segment->nodes()) : std::nullopt;
    known.least_number = head ? head->number : newest + 1;
    if (known.least_number < oldest.head.number &&
        std::ranges::count(passed_over, known.segment->producer()) == 0)
      oldest = {Finding::What::item, index, buffer, *head};
  }
  return oldest;
}

// An item whose data is pending holds up its producer's later ones, in whichever segment they are.
QueueConsumer::Finding QueueConsumer::find_next() {
  using What = Finding::What;
  const std::uint64_t newest = core_.state().put_count();
  entries_.resize(std::max<std::size_t>(entries_.size(), core_.state().entries_used()));
  for (std::vector<std::uint64_t> passed_over;;) {
    Finding found = find_oldest(newest, passed_over);
    if (found.what == What::nothing && !passed_over.empty()) found.what = What::pending;
    if (found.what != What::item) return found;
    const SegmentReader& segment = *entries_[found.index].segment;
    const SegmentReader::Data data = segment.data_of(*found.head.node);
    if (data == SegmentReader::Data::lost) found.what = What::lost_item;
    if (data != SegmentReader::Data::pending) return found;
    passed_over.push_back(segment.producer());
  }
}

// Whatever can fail or take long comes before the claim, and outside the lock.
Attempt QueueConsumer::try_take(Item& item) {
  using What = Finding::What;
  for (std::unique_lock lock(mutex_);;) {
    core_.queue().require_open();
    if (!put_back_.empty()) {
      item = std::move(put_back_.front());
      put_back_.pop_front();
      --items_put_back_;
      return Attempt::over;
    }
    const Finding found = find_next();
    if (found.what == What::nothing) return Attempt::must_sleep;
    if (found.what == What::pending) return Attempt::must_poll;
    if (found.what == What::unopened_segment) {
      open_segment(found, lock);
      continue;
    }
    std::shared_ptr<SegmentReader> segment = entries_[found.index].segment;
    if (found.what == What::item && !segment->is_mapped()) {
      lock.unlock();
      segment->map_gpu();
      lock.lock();
    } else if (core_.state().try_claim(found.index, found.head, core_.queue().session().client_id())) {
      auto claimed = std::make_unique<ClaimedItem>(std::move(segment), *found.head.node);
      core_.event_of(QueueCore::Side::producer).state().notify();
      if (found.what == What::lost_item) continue;
      item = std::move(claimed);
      return Attempt::over;
    }
  }
}

void QueueConsumer::open_segment(const Finding& finding, std::unique_lock<std::mutex>& lock) {
  const auto is_current = [&] { return core_.state().entry(finding.index).buffer == finding.buffer; };
  std::shared_ptr<SegmentReader> segment;
  lock.unlock();
  try {
    segment = std::make_shared<SegmentReader>(core_, finding.buffer);
  } catch (const Error&) {
    if (is_current()) rethrow_with("cannot reach the next item of " + core_.queue().describe());
  }
  lock.lock();
  if (segment && is_current() && !core_.queue().closed())
    entries_[finding.index].segment = std::move(segment);
}

std::optional<Attempt> QueueConsumer::foresee_take(bool may_wait) {
  const auto lock = may_wait ? std::unique_lock(mutex_) : std::unique_lock(mutex_, std::try_to_lock);
  if (!lock) return std::nullopt;
  if (!put_back_.empty()) return Attempt::over;
  const Finding::What what = find_next().what;
  if (what == Finding::What::nothing) return Attempt::must_sleep;
  return what == Finding::What::pending ? Attempt::must_poll : Attempt::over;
}

void QueueConsumer::put_back(Item item) {
  const std::lock_guard lock(mutex_);
  if (core_.queue().closed()) return;
  put_back_.push_front(std::move(item));
  ++items_put_back_;
  core_.event_of(QueueCore::Side::consumer).state().wake();
}

// Unmapping a large segment takes long, so that follows the lock.
void QueueConsumer::trim() {
  std::vector<std::shared_ptr<SegmentReader>> gone;
  const std::lock_guard lock(mutex_);
  for (std::uint32_t index = 0; index < entries_.size(); ++index) {
    auto& segment = entries_[index].segment;
    if (segment && segment->buffer() != core_.state().entry(index).buffer) gone.push_back(std::move(segment));
  }
}

void QueueConsumer::close() noexcept {
  const std::lock_guard lock(mutex_);
  put_back_.clear();
  entries_.clear();
}

}  // namespace cuev::detail
