#include "daemon/registry/queue_store.hpp"

#include <algorithm>
#include <cuev/errors.hpp>

#include "support/format.hpp"

namespace cuev::daemon {
namespace {

QueueParts::NewcomerKey key_of(const Opening& opening) { return {opening.client, opening.id}; }
QueueParts::NewcomerKey key_of_token(std::uint64_t token) { return {0, token}; }

// The daemon's own mark on a newcomer: somebody meant it to use the queue.
constexpr std::uint32_t kHasToken = 1U << 31;

}  // namespace

void QueueStore::add(Object& queue) {
  queue.queue = std::make_unique<QueueParts>();
  try {
    for (auto [event, role] : {std::pair(&queue.queue->items, "items"), {&queue.queue->room, "room"}}) {
      *event = &objects_.add(proto::Kind::counter, std::nullopt, nullptr);
      objects_.make_part_of(queue, **event, role);
    }
    restore(queue);
  } catch (const Error&) {
    objects_.remove_name(queue);
    throw;
  }
}

void QueueStore::set_limits(const Object& queue, proto::QueueLimits limits) {
  proto::QueueHeader& header = queue.queue->state().header();
  const auto settled = [](std::uint64_t stated, std::uint64_t wanted, const char* unit) {
    if (stated == 0 || wanted == 0 || stated == wanted) return std::max(stated, wanted);
    throw AlreadyExists(
        support::format("the name is taken by a queue with a limit of {} {}, not {}; give the same or none, "
                        "or remove that queue",
                        stated, unit, wanted));
  };
  const std::uint64_t items = settled(header.max_items, limits.items, "items");
  header.max_bytes = settled(header.max_bytes, limits.bytes, "bytes");
  header.max_items = items;
}

void QueueStore::restore(Object& queue) {
  if (queue.resources->memory)
    queue.queue->control = support::map_shared(queue.resources->memory.get(), 0, sizeof(proto::QueueMemory));
  else
    queue.queue->control = support::map_anonymous(sizeof(proto::QueueMemory));  // it stayed with its holders
  queues_.insert(&queue);
  for (const Object* event : {queue.queue->items, queue.queue->room}) queue_of_event_[event] = &queue;
  write_header(queue);
}

void QueueStore::forget(const Object& object) {
  if (!object.queue) return;
  queues_.erase(const_cast<Object*>(&object));
  for (const Object* event : {object.queue->items, object.queue->room}) queue_of_event_.erase(event);
}

std::uint32_t QueueStore::attach(Object& queue, QueueSegment segment) {
  auto& segments = queue.queue->segments;
  const auto index = static_cast<std::uint32_t>(std::ranges::find(segments, nullptr, &QueueSegment::host) -
                                                segments.begin());
  if (index == proto::kMaxSegments) {
    throw LimitExceeded(support::format(
        "its items lie in {} segments, which is the limit; get some, or use fewer producers", index));
  }
  if (index == segments.size()) segments.emplace_back();
  segments[index] = segment;
  for (Object* part : {segment.host, segment.gpu, segment.filled}) {
    if (part != nullptr) objects_.make_part_of(queue, *part, support::format("segment{}", index));
  }
  queue.queue->state().entry(index).buffer = segment.host->id();
  write_header(queue);
  return index;
}

// Whoever comes when all have gone may replace them, and so starts afresh. Returns that for each side.
std::uint32_t QueueStore::forgive_losses(QueueParts& parts) {
  std::uint32_t replaces = 0;
  for (const auto& [event, bit] :
       {std::pair(parts.items, proto::kMayReplaceProducers), {parts.room, proto::kMayReplaceConsumers}}) {
    bool had_some = objects_.state_of(*event).health() != proto::Health::open;
    bool has_some = false;
    for (const Opening* opening : event->openings) {
      if (objects_.holder_of(*opening).recorder != 0)
        (clients_.has_left(*opening) ? had_some : has_some) = true;
    }
    if (!had_some || has_some) continue;
    replaces |= bit;
    event->ending = proto::Health::open;
    objects_.mark_changed(*event);
  }
  return replaces;
}

// A process that hands the queue out is not itself waited for.
void QueueStore::note_shared(const Opening& opening, std::uint64_t token) {
  QueueParts* parts = opening.object->queue.get();
  if (parts == nullptr) return;
  parts->newcomers.erase(key_of(opening));
  parts->newcomers[key_of_token(token)] = proto::kAnyNewcomer | kHasToken | forgive_losses(*parts);
  write_header(*opening.object);
}

void QueueStore::note_opened(const Opening& opening, std::uint64_t token) {
  QueueParts* parts = opening.object->queue.get();
  if (parts == nullptr) return;
  const auto given = parts->newcomers.extract(key_of_token(token));
  if (!given) static_cast<void>(forgive_losses(*parts));
  parts->newcomers[key_of(opening)] = given ? given.mapped() : proto::kAnyNewcomer;
  write_header(*opening.object);
}

void QueueStore::note_role(Opening& opening, bool consumes) {
  if (!opening.object->queue) return;
  opening.consumes = opening.consumes || consumes;
  opening.object->queue->newcomers.erase(key_of(opening));
  write_header(*opening.object);
}

// Only an event's opening tells a death from an exit, so each holder closes `items` before the queue.
void QueueStore::note_leaving(const Opening& opening, Leaving how) {
  Object& object = *opening.object;
  if (object.queue) {
    object.queue->newcomers.erase(key_of(opening));
    return write_header(object);
  }
  const auto found = queue_of_event_.find(&object);
  if (found == queue_of_event_.end() || &object != found->second->queue->items || remembers_loss(object))
    return;
  const bool was_expected = std::ranges::any_of(found->second->queue->newcomers, [&](const auto& newcomer) {
    return newcomer.first.first == opening.client && (newcomer.second & kHasToken) != 0;
  });
  if (!was_expected || how == Leaving::cancelled) return;
  object.ending = clients_.ending_of(opening, how);
  objects_.state_of(object).blame(clients_.who(opening.client));
}

bool QueueStore::remembers_loss(const Object& event) const {
  return event.ending == proto::Health::lost && queue_of_event_.contains(&event);
}

void QueueStore::keep_only_if_needed(Object& object) {
  if (!object.queue || !object.keep) return;
  const auto is_present = [&](const Opening* opening) { return !clients_.has_left(*opening); };
  if (object.queue->state().size() != 0 || object.users != 0 ||
      std::ranges::any_of(object.openings, is_present))
    return;
  // A last holder may have put an item between the first look and its own end.
  if (object.queue->state().size() != 0) return;
  objects_.set_keep(object, false);
  objects_.drop_name(object);
}

void QueueStore::tick() {
  for (Object* queue : std::vector(queues_.begin(), queues_.end())) {
    const auto has_expired = [&](const auto& newcomer) {
      return newcomer.first.first == 0 && !tokens_.all().contains(newcomer.first.second);
    };
    if (std::erase_if(queue->queue->newcomers, has_expired) != 0) write_header(*queue);
    drop_drained_segments(*queue);
    end_if_no_producer_can_come(*queue);
    if (!queue->keep || !queue->openings.empty()) continue;
    keep_only_if_needed(*queue);
    if (!queue->keep) objects_.free_if_unused(*queue);
  }
}

// All who were given the queue have left without a put, or are consumers.
void QueueStore::end_if_no_producer_can_come(Object& queue) {
  const Object& items = *queue.queue->items;
  if (items.ending == proto::Health::open || objects_.state_of(items).health() == items.ending) return;
  const auto consumes = [](const Opening* opening) { return opening->consumes; };
  if (queue.queue->newcomers.empty() && std::ranges::all_of(queue.openings, consumes) &&
      !objects_.has_recorder(items) && !objects_.state_of(items).broken())
    objects_.update_health(items);
}

// A consumer opens a segment before it claims an item, and so keeps the memory for as long as it reads.
void QueueStore::drop_drained_segments(Object& queue) {
  const proto::QueueState state = queue.queue->state();
  const auto is_the_producers = [](const Opening* opening) { return opening->created; };
  for (std::uint32_t index = 0; index < queue.queue->segments.size(); ++index) {
    const QueueSegment segment = queue.queue->segments[index];
    if (segment.host == nullptr || std::ranges::any_of(segment.host->openings, is_the_producers)) continue;
    static_cast<void>(state.put_count());  // its producer may have died before counting its last item
    if (state.entry(index).taken < state.entry(index).published) continue;
    state.entry(index).buffer = 0;
    queue.queue->segments[index] = {};
    for (Object* part : {segment.host, segment.gpu, segment.filled}) objects_.drop_user(part);
    write_header(queue);
  }
}

void QueueStore::write_header(const Object& queue) {
  objects_.mark_changed(queue);
  const QueueParts& parts = *queue.queue;
  std::uint32_t newcomers = 0;
  for (const auto& [key, marks] : parts.newcomers) newcomers |= marks & ~kHasToken;
  proto::QueueHeader& header = parts.state().header();
  header.entries_used = static_cast<std::uint32_t>(parts.segments.size());
  header.segment_bytes = parts.bytes_on(&QueueSegment::host) + parts.bytes_on(&QueueSegment::gpu);
  if (header.newcomers.exchange(newcomers) == newcomers) return;
  for (const Object* event : {parts.items, parts.room}) objects_.state_of(*event).wake();
}

}  // namespace cuev::daemon
