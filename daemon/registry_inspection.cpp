// What the registry does for somebody who is looking into a job: describes it, and breaks what it is stuck
// on.
#include <cuev/errors.hpp>

#include <fmt/format.h>
#include "daemon/log.hpp"
#include "daemon/registry.hpp"
#include "daemon/similar_names.hpp"

namespace cuev::daemon {
namespace {

using proto::Kind;
using proto::Snapshot;

constexpr std::size_t kBucketsPerStep = 256;

std::uint64_t milliseconds_since(std::uint32_t moment) {
  return support::milliseconds(proto::Centiseconds(proto::moment(Clock::now()) - moment));
}

// A wait's ticket is written after its other fields, so it is read before them.
void read_holder_entry(const proto::HolderEntry& holder, Snapshot::Hold& row) {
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

}  // namespace

Snapshot::Object Registry::describe_object(const Object& object) const {
  Snapshot::Object row{.id = object.id(),
                       .name = object.name,
                       .kind = object.kind,
                       .named = object.named,
                       .keep = object.keep};
  if (object.backing) row.gpu = object.backing->gpu;
  if (object.kind == Kind::buffer) row.bytes = object.backing->bytes;
  if (object.parts) {
    row.slots = object.parts->shape.slots;
    row.latest = object.parts->shape.latest;
    row.bytes = object.parts->shape.slot_bytes;
  }
  if (object.is_event()) {
    const proto::Progress progress = state_of(object).observe();
    row.timing = object.has_timing();
    row.completed = progress.completed;
    row.health = progress.health;
    if (row.health == proto::Health::broken) row.reason = state_of(object).culprit().reason;
    row.is_part = table_.table().issue(object.ref.slot).in_channel != 0;
    row.issued = std::max(state_of(object).issued(), progress.completed);
  }
  return row;
}

// The holder entries come before the event, so a wait that has ended meanwhile shows as having its ticket.
void Registry::add_to(SnapshotDraft& draft, const Object& object) const {
  for (const Hold* hold : object.holds) {
    const proto::ProcessInfo& who = clients_.at(hold->client).who;
    draft.clients.try_emplace(hold->client, Snapshot::Client{hold->client, who.pid, who.program});
    Snapshot::Hold& row =
        draft.snapshot.holds.emplace_back(Snapshot::Hold{.object = object.id(), .client = hold->client});
    if (object.parts && object.parts->descriptions.contains(hold->client)) {
      const Description& description = object.parts->descriptions.at(hold->client);
      row.role = description.role;
      row.awaited = description.awaited;
    }
    if (!object.is_event()) continue;
    read_holder_entry(table_.table().holder(hold->holder), row);
    row.inside_record = state_of(object).is_owned_by(hold->holder);
  }
  draft.snapshot.objects.push_back(describe_object(object));
  if (!object.parts) return;
  for (const Object* event : events_of(object))
    draft.parts[event->id()] = {object.id(), event == object.parts->ready};
  if (ring_uses_.at(object.parts->buffer).channel == object.id())
    draft.parts[object.parts->buffer->id()] = {object.id(), false};
}

// An object keeps its bucket until the map grows, which it can do only a few times.
bool Registry::add_some_to(SnapshotDraft& draft) const {
  if (draft.buckets != objects_.bucket_count()) {
    draft = {.buckets = objects_.bucket_count()};
    draft.snapshot.objects.reserve(objects_.bucket_count());
    draft.snapshot.holds.reserve(objects_.bucket_count() + table_.table().holders_used());
  }
  const std::size_t end = std::min(draft.next_bucket + kBucketsPerStep, draft.buckets);
  for (std::size_t& bucket = draft.next_bucket; bucket < end; ++bucket) {
    std::for_each(objects_.begin(bucket), objects_.end(bucket),
                  [&](const auto& entry) { add_to(draft, entry.second); });
  }
  if (end < draft.buckets) return false;
  for (const auto& [id, client] : clients_)
    draft.clients.try_emplace(id, Snapshot::Client{id, client.who.pid, client.who.program});
  return true;
}

std::vector<Registry::Object*> Registry::events_of(const Object& channel) {
  std::vector<Object*> events{channel.parts->ready};
  std::ranges::copy_if(channel.parts->done, std::back_inserter(events),
                       [](const Object* done) { return done != nullptr; });
  return events;
}

// Processes can be stuck on an object whose name has gone, as after it was sent by token.
Registry::Object& Registry::find_to_break(std::string_view name) {
  if (Object* object = find_by_name(name)) return *object;
  std::vector<Object*> matches;
  for (auto& [id, object] : objects_) {
    if (object.name != name || object.holds.empty() || object.kind == Kind::buffer) continue;
    const Object& event = object.parts ? *object.parts->ready : object;
    const bool is_part = !object.parts && table_.table().issue(object.ref.slot).in_channel != 0;
    if (!is_part && !state_of(event).broken()) matches.push_back(&object);
  }
  if (matches.empty()) throw NotFound("nothing has that name" + suggest(name, std::nullopt));
  if (matches.size() == 1) return *matches.front();
  throw InvalidArgument(
      fmt::format("{} objects once had that name, and none has it now; end their processes", matches.size()));
}

// Recorders live on, so their late writes come out as they leave, like those of any broken event's.
void Registry::break_by_name(std::string_view name, proto::ProcessInfo who) {
  Object& object = find_to_break(name);
  if (object.kind == Kind::buffer)
    throw InvalidArgument("it is a buffer, which nobody waits for; use remove");
  who.reason = proto::BreakReason::request;
  Object& event = object.parts ? *object.parts->ready : object;
  state_of(event).break_for_good(who);
  quarantine(event, who, "asked for that");
  // Consumers' events only end, which wakes the producer's thread. A break would also let its stream write
  // over slots that are still being read.
  for (const Object* done : object.parts ? events_of(object) : std::vector<Object*>{}) {
    state_of(*done).blame(who);
    state_of(*done).end_without_recorder(proto::Health::lost, [] { return false; });
  }
  object.keep = false;
  drop_name(object);
}

std::string Registry::suggest(std::string_view missing, std::optional<Kind> kind) const {
  if (names_.contains(missing)) return "; this process has seen the last channel of that name end";
  SimilarNames similar(missing);
  for (const auto& [name, object] : names_) {
    if (!kind || noun(*kind) == noun(object->kind)) similar.consider(name);
  }
  return similar.suggestion();
}

}  // namespace cuev::daemon
