#include "daemon/registry/queue_store.hpp"

#include <algorithm>
#include <cuev/errors.hpp>

#include "support/format.hpp"

namespace cuev::daemon {
namespace {

using NewcomerSort = QueueParts::Newcomer::Sort;

constexpr std::chrono::seconds kTimeToEnd{30};

bool has_role(const Opening& opening) { return opening.produces || opening.consumes; }
QueueParts::NewcomerKey key_of(const Opening& opening) { return {opening.client, opening.id}; }
QueueParts::NewcomerKey key_of_token(std::uint64_t token) { return {0, token}; }

}  // namespace

QueueParts::Newcomer QueueStore::newcomer_at(Clock::time_point now, NewcomerSort sort) {
  if (sort == NewcomerSort::opener) return {};
  return {sort, now + (sort == NewcomerSort::sharer ? kTimeToShareMore : kTimeToStart)};
}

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
  events_.insert({queue.queue->items, queue.queue->room});
  write_header(queue);
}

void QueueStore::forget(const Object& object) {
  if (!object.queue) return;
  queues_.erase(const_cast<Object*>(&object));
  for (const Object* event : {object.queue->items, object.queue->room}) events_.erase(event);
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

// Whoever comes when all of a side have gone may replace them, and so starts afresh.
void QueueStore::forgive_losses(const QueueParts& parts) {
  const auto is_at_work = [&](const Opening* opening) {
    return objects_.holder_of(*opening).recorder != 0 && !clients_.has_left(*opening);
  };
  for (Object* event : {parts.items, parts.room}) {
    if (objects_.state_of(*event).health() == proto::Health::open ||
        std::ranges::any_of(event->openings, is_at_work))
      continue;
    event->ending = proto::Health::open;
    objects_.mark_changed(*event);
  }
}

void QueueStore::note_shared(const Opening& opening, std::uint64_t token, Clock::time_point now) {
  QueueParts* parts = opening.object->queue.get();
  if (parts == nullptr) return;
  forgive_losses(*parts);
  if (!has_role(opening)) {
    QueueParts::Newcomer& sharer = parts->newcomers[key_of(opening)];
    if (sharer.sort != NewcomerSort::token_holder) sharer = newcomer_at(now, NewcomerSort::sharer);
  }
  parts->newcomers[key_of_token(token)] = newcomer_at(now, NewcomerSort::token_holder);
  write_header(*opening.object);
}

void QueueStore::note_opened(const Opening& opening, std::uint64_t token) {
  QueueParts* parts = opening.object->queue.get();
  if (parts == nullptr) return;
  const auto given = parts->newcomers.extract(key_of_token(token));
  if (!given && opening.object->keep) forgive_losses(*parts);
  parts->newcomers[key_of(opening)] = given ? given.mapped() : QueueParts::Newcomer{};
  write_header(*opening.object);
}

void QueueStore::note_role(Opening& opening, bool consumes) {
  if (!opening.object->queue) return;
  opening.consumes = opening.consumes || consumes;
  opening.produces = opening.produces || !consumes;
  opening.object->queue->newcomers.erase(key_of(opening));
  write_header(*opening.object);
}

void QueueStore::expect_end_of(Object& queue, std::uint32_t pid, Clock::time_point now) {
  if (queue.queue) queue.queue->expected_ends[pid] = now + kTimeToEnd;
}

void QueueStore::mark_exit_if_expected(const Opening& opening) {
  const QueueParts& parts = *opening.object->queue;
  if (!parts.expected_ends.contains(clients_.who(opening.client).pid)) return;
  for (const Object* event : {parts.items, parts.room}) {
    for (const Opening* of_event : event->openings) {
      if (of_event->client == opening.client) objects_.holder_of(*of_event).leaving = 1;
    }
  }
}

// One that leaves with no role might have taken either. Only an event's opening tells a death from an exit,
// so a holder's queue closes before its events. Anybody may look at a named queue, so there it takes a token.
void QueueStore::note_leaving(const Opening& opening, Leaving how) {
  Object& queue = *opening.object;
  if (!queue.queue) return;
  if (how == Leaving::gone) mark_exit_if_expected(opening);
  const auto newcomer = queue.queue->newcomers.extract(key_of(opening));
  const NewcomerSort sort = newcomer ? newcomer.mapped().sort : NewcomerSort::sharer;
  const bool had_token = sort == NewcomerSort::token_holder;
  const bool was_expected = had_token || (sort == NewcomerSort::sharer && !queue.keep && !has_role(opening));
  if (was_expected && how != Leaving::cancelled) {
    const bool died = std::ranges::any_of(queue.queue->items->openings, [&](const Opening* of_items) {
      return of_items->client == opening.client && clients_.ending_of(*of_items, how) == proto::Health::lost;
    });
    for (Object* event : {queue.queue->items, queue.queue->room}) {
      if (had_token || !objects_.has_recorder(*event))
        note_no_show(*event, died ? proto::Health::lost : proto::Health::closed,
                     clients_.who(opening.client));
    }
  }
  write_header(queue);
}

void QueueStore::note_revoked(Object& queue, std::uint64_t token, proto::Health ending) {
  if (!queue.queue || queue.queue->newcomers.erase(key_of_token(token)) == 0) return;
  for (Object* event : {queue.queue->items, queue.queue->room}) note_no_show(*event, ending, {});
  write_header(queue);
}

// A close never hides a loss.
void QueueStore::note_no_show(Object& event, proto::Health ending, const proto::ProcessInfo& who) {
  if (event.ending == proto::Health::lost ||
      (ending == proto::Health::closed && objects_.state_of(event).health() != proto::Health::open))
    return;
  event.ending = ending;
  objects_.state_of(event).blame(who);
  objects_.mark_changed(event);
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

void QueueStore::tick(Clock::time_point now) {
  for (Object* queue : std::vector(queues_.begin(), queues_.end())) {
    expire_newcomers(*queue, now);
    std::erase_if(queue->queue->expected_ends, [&](const auto& end) { return end.second <= now; });
    drop_drained_segments(*queue);
    end_sides_that_nobody_will_join(*queue);
    if (!queue->keep || !queue->openings.empty()) continue;
    keep_only_if_needed(*queue);
    if (!queue->keep) objects_.free_if_unused(*queue);
  }
}

// A token that nobody opened counts as a loss only to a side that nobody else has joined.
void QueueStore::expire_newcomers(Object& queue, Clock::time_point now) {
  QueueParts& parts = *queue.queue;
  bool has_changed = false;
  for (auto& [key, newcomer] : parts.newcomers) {
    if (!newcomer.until || now < *newcomer.until) continue;
    newcomer.until.reset();
    has_changed = true;
  }
  std::erase_if(parts.newcomers, [](const auto& newcomer) {
    return newcomer.second.sort == NewcomerSort::sharer && !newcomer.second.until;
  });
  const auto has_expired = [&](const auto& newcomer) {
    return newcomer.first.first == 0 && !tokens_.all().contains(newcomer.first.second);
  };
  if (std::erase_if(parts.newcomers, has_expired) != 0) {
    has_changed = true;
    for (Object* event : {parts.items, parts.room}) {
      if (objects_.state_of(*event).health() == proto::Health::open && !objects_.has_recorder(*event))
        note_no_show(*event, proto::Health::lost, {});
    }
  }
  if (has_changed) write_header(queue);
}

void QueueStore::end_sides_that_nobody_will_join(const Object& queue) {
  if (!queue.queue->newcomers.empty()) return;
  for (const Object* event : {queue.queue->items, queue.queue->room}) {
    const proto::Health health = objects_.state_of(*event).health();
    if (event->ending != proto::Health::open && health != event->ending && health != proto::Health::broken &&
        !objects_.has_recorder(*event))
      objects_.update_health(*event);
  }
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
  for (const auto& [key, newcomer] : parts.newcomers) {
    newcomers |= proto::kAnyNewcomer;
    if (newcomer.sort == NewcomerSort::token_holder && newcomer.until) newcomers |= proto::kStartingNewcomer;
  }
  proto::QueueHeader& header = parts.state().header();
  header.entries_used = static_cast<std::uint32_t>(parts.segments.size());
  header.segment_bytes = parts.bytes_on(&QueueSegment::host) + parts.bytes_on(&QueueSegment::gpu);
  if (header.newcomers.exchange(newcomers) == newcomers) return;
  for (const Object* event : {parts.items, parts.room}) objects_.state_of(*event).wake();
}

}  // namespace cuev::daemon
