#include "client/queue/item_copier.hpp"

#include <cstring>

#include "support/format.hpp"

namespace cuev::detail {

OpenEvent& ItemCopier::done_event() {
  const std::lock_guard lock(mutex_);
  if (!done_) {
    done_.emplace(
        OpenEvent::make(core_.request(proto::Create{.kind = proto::Kind::counter}), core_.wording()));
    (*done_)->record_order().carries_data = false;
  }
  return **done_;
}

void ItemCopier::copy(ClaimedItem& item, std::span<const QueueTarget> targets, CUstream stream) {
  bool uploads = false;
  bool downloads = false;
  bool uses_stream = false;
  for (const QueueTarget& target : targets) {
    const QueuePart part = item.segment->part(item.node, target.part);
    if (part.size == 0) continue;
    if (target.data == nullptr)
      throw InvalidArgument(support::format("the target of part {} is null", target.part));
    uploads = uploads || (target.on_gpu && !part.on_gpu);
    downloads = downloads || (part.on_gpu && !target.on_gpu);
    uses_stream = uses_stream || part.on_gpu || target.on_gpu;
    if (!part.on_gpu && !target.on_gpu) std::memcpy(target.data, part.data, part.size);
  }
  if (!uses_stream) return;

  const StreamScope scope(done_event(), stream);
  if (uploads) item.segment->pin();
  try {
    for (const QueueTarget& target : targets) {
      const QueuePart part = item.segment->part(item.node, target.part);
      if (part.size == 0 || !(part.on_gpu || target.on_gpu)) continue;
      driver::cuda().copy(reinterpret_cast<CUdeviceptr>(target.data),
                          reinterpret_cast<CUdeviceptr>(part.data), part.size, stream);
    }
    if (!downloads) return mark_reads(item, stream);
  } catch (const Error&) {
    driver::cuda().stream_synchronize.unchecked(stream);  // no ticket covers the copies that were queued
    throw;
  }
  driver::cuda().stream_synchronize(stream);
}

// Tickets complete in order, so the last one covers every stream that has read the item.
void ItemCopier::mark_reads(ClaimedItem& item, CUstream stream) {
  OpenEvent& done = done_event();
  item.end_of_reads =
      CompletionMark::of(done, done.recorder().record(stream, Backoff({}, WaitPolicy::sleep)));
  std::uint64_t bytes = 0;
  for (std::size_t index = 0; index < item.node.parts; ++index)
    bytes += item.segment->part(item.node, index).size;
  const std::lock_guard lock(mutex_);
  forget_finished_reads();
  queued_.push_back({*item.end_of_reads, bytes});
  queued_bytes_ += bytes;
}

// Returns whether the rest are few enough. One large item may be under way while the next is taken.
bool ItemCopier::forget_finished_reads() {
  for (; !queued_.empty() && queued_.front().end.is_reached(core_.queue().session().table());
       queued_.pop_front())
    queued_bytes_ -= queued_.front().bytes;
  return queued_bytes_ <= kMostQueuedBytes || queued_.size() <= 1;
}

void ItemCopier::catch_up(Backoff& backoff) {
  const auto has_caught_up = [&] {
    const std::lock_guard lock(mutex_);
    return forget_finished_reads();
  };
  while (!has_caught_up() && !core_.queue().closed() && backoff.advance()) backoff.nap();
}

}  // namespace cuev::detail
