#include "daemon/registry/snapshot_builder.hpp"

#include <algorithm>
#include <unordered_set>

namespace cuev::daemon {
namespace {

using proto::Kind;
using proto::Snapshot;

constexpr std::size_t kBucketsPerStep = 256;

std::uint64_t milliseconds_since(std::uint32_t moment) {
  return support::milliseconds(proto::Centiseconds(proto::moment(Clock::now()) - moment));
}

// A wait's ticket is written after its other fields, so it is read before them.
void read_holder_entry(const proto::HolderEntry& holder, Snapshot::Opening& row) {
  row.recorder = holder.recorder != 0;
  row.last_ticket = holder.last_ticket;
  row.waiting_for = holder.waiting_for;
  if (row.waiting_for != 0) {
    row.subject = holder.waiting_subject;
    row.in_loop = holder.waiting_in_loop != 0;
    row.waiting_ms = milliseconds_since(holder.waiting_since);
  }
  row.blocked_on = holder.blocked_on;
  if (row.blocked_on != 0) row.blocked_ms = milliseconds_since(holder.blocked_since);
}

Snapshot::Object row_of(const ObjectStore& objects, const Object& object) {
  Snapshot::Object row{.id = object.id(),
                       .name = object.name,
                       .kind = object.kind,
                       .named = object.named,
                       .keep = object.keep,
                       .is_part = object.is_part};
  if (object.resources) row.gpu = object.resources->gpu;
  if (object.kind == Kind::buffer) row.bytes = object.resources->bytes;
  if (object.parts) {
    row.slots = object.parts->shape.slots;
    row.latest = object.parts->shape.latest;
    row.bytes = object.parts->shape.slot_bytes;
  }
  if (object.queue) {
    const proto::QueueState queue = object.queue->state();
    row.slots = queue.header().max_items;
    row.bytes = object.queue->bytes_on(&QueueSegment::host);
    row.gpu_bytes = object.queue->bytes_on(&QueueSegment::gpu);
    row.issued = queue.put_count();
    row.completed = std::min(queue.taken_count(), row.issued);
    row.health = objects.state_of(*object.queue->items).health();
  }
  if (object.is_event()) {
    const proto::EventState event = objects.state_of(object);
    const proto::Progress progress = event.observe();
    row.timing = object.has_timing();
    row.completed = progress.completed;
    row.health = progress.health;
    if (row.health == proto::Health::broken) row.reason = event.culprit().reason;
    row.issued = std::max(event.issued(), progress.completed);
  }
  return row;
}

}  // namespace

// The holder entries come before the event, so a wait that has ended meanwhile shows as having its ticket.
void SnapshotBuilder::copy(const RegistryState& state, const Object& object) {
  for (const Opening* opening : object.openings) {
    const ClientId client = opening->client;
    const proto::ProcessInfo& who = state.clients.who(client);
    clients_.try_emplace(client, Snapshot::Client{client, who.pid, who.program});
    Snapshot::Opening& row =
        snapshot_.openings.emplace_back(Snapshot::Opening{.object = object.id(), .client = client});
    if (object.parts && object.parts->descriptions.contains(client)) {
      const RoleDescription& description = object.parts->descriptions.at(client);
      row.role = description.role;
      row.awaited = description.awaited;
    }
    if (!object.is_event()) continue;
    read_holder_entry(state.objects.holder_of(*opening), row);
    row.inside_record = state.objects.state_of(object).is_owned_by(opening->holder);
  }
  snapshot_.objects.push_back(row_of(state.objects, object));
  if (object.queue) {
    queue_events_[object.queue->items->id()] = {object.id(), true};
    queue_events_[object.queue->room->id()] = {object.id(), false};
  }
  if (!object.parts) return;
  for (const Object* event : object.parts->events())
    parts_[event->id()] = {object.id(), event == object.parts->ready};
  if (state.channels.use_of(*object.parts->buffer)->channel == object.id())
    parts_[object.parts->buffer->id()] = {object.id(), false};
}

// An object keeps its bucket until the map grows, which it can do only a few times.
bool SnapshotBuilder::copy_some(const RegistryState& state) {
  const ObjectStore::ById& objects = state.objects.all();
  if (buckets_ != objects.bucket_count()) {
    *this = {};
    buckets_ = objects.bucket_count();
    snapshot_.objects.reserve(buckets_);
    snapshot_.openings.reserve(buckets_ + state.table.table().holders_used());
  }
  const std::size_t end = std::min(next_bucket_ + kBucketsPerStep, buckets_);
  for (; next_bucket_ < end; ++next_bucket_) {
    std::for_each(objects.begin(next_bucket_), objects.end(next_bucket_),
                  [&](const auto& entry) { copy(state, entry.second); });
  }
  if (end < buckets_) return false;
  for (const auto& [id, client] : state.clients.all())
    clients_.try_emplace(id, Snapshot::Client{id, client.who.pid, client.who.program});
  return true;
}

Snapshot SnapshotBuilder::finish(std::uint64_t ipc_limit) && {
  std::unordered_set<std::uint64_t> whole_channels;
  for (const Snapshot::Object& row : snapshot_.objects) {
    const auto part = parts_.find(row.id);
    if (part != parts_.end() && part->second.is_the_producers) whole_channels.insert(part->second.owner);
  }
  std::unordered_set<std::uint64_t> left_out;
  for (Snapshot::Object& row : snapshot_.objects) {
    if (row.kind == Kind::channel && !whole_channels.contains(row.id)) left_out.insert(row.id);
    if (const auto part = parts_.find(row.id);
        part != parts_.end() && whole_channels.contains(part->second.owner)) {
      row.channel = part->second.owner;
      row.is_ready = part->second.is_the_producers;
    }
    if (const auto part = queue_events_.find(row.id); part != queue_events_.end()) {
      row.queue = part->second.owner;
      row.is_items = part->second.is_the_producers;
    }
    if (row.gpu.empty()) continue;
    // Its worker or helper may have gone.
    auto gpu = std::ranges::find(snapshot_.gpus, row.gpu, &Snapshot::Gpu::uuid);
    if (gpu == snapshot_.gpus.end())
      gpu = snapshot_.gpus.insert(gpu, {.uuid = row.gpu, .ipc_limit = ipc_limit});
    gpu->ipc_events += row.kind == Kind::ipc ? 1 : 0;
    gpu->buffer_bytes += row.bytes;
  }
  std::erase_if(snapshot_.objects, [&](const Snapshot::Object& row) { return left_out.contains(row.id); });
  std::erase_if(snapshot_.openings,
                [&](const Snapshot::Opening& row) { return left_out.contains(row.object); });
  for (auto& [id, client] : clients_) snapshot_.clients.push_back(std::move(client));
  return std::move(snapshot_);
}

}  // namespace cuev::daemon
