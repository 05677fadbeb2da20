// Daemons of other releases read these keys. A record is merged into the one before, so it has every field
// that can ever go away again.
#include "daemon/registry/registry_records.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "daemon/registry/event_breaks.hpp"

namespace cuev::proto {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ProcessInfo, pid, program)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(EventRef, slot, generation, base)

void to_json(nlohmann::json& record, const RingShape& shape) {
  record = {{"slots", shape.slots},
            {"slot_bytes", shape.slot_bytes},
            {"metadata_bytes", shape.metadata_bytes},
            {"latest", shape.latest}};
}

void from_json(const nlohmann::json& record, RingShape& shape) {
  shape = {record.at("slots"), record.at("slot_bytes"), record.at("metadata_bytes"), record.at("latest")};
}

}  // namespace cuev::proto

namespace cuev::daemon {
namespace {

using nlohmann::json;
using Section = ChangeSet::Section;

// The last daemon may have given out ids that it did not live to save, and a standby may still have them.
constexpr std::uint64_t kIdsSkipped = 1000;

const char* key_of(Section section) {
  return std::array{"objects", "tokens", "clients", "lost_names"}.at(static_cast<std::size_t>(section));
}

// Calls `visit` with the id and the record of each entry.
template <class Visit>
void for_each_record(const json& saved, Section section, Visit visit) {
  if (!saved.contains(key_of(section))) return;
  for (const auto& entry : saved.at(key_of(section)).items()) visit(std::stoull(entry.key()), entry.value());
}

bool has_value(const json& record, const char* key) {
  return record.contains(key) && !record.at(key).is_null();
}

std::uint64_t id_or_zero(const Object* object) { return object != nullptr ? object->id() : 0; }

json parts_record(const ChannelParts& parts) {
  std::array<std::uint64_t, proto::kMaxConsumers> done{};
  std::ranges::transform(parts.done, done.begin(), id_or_zero);
  json descriptions = json::array();
  for (const auto& [client, words] : parts.descriptions)
    descriptions.push_back({client, words.role, words.awaited});
  return {{"shape", parts.shape},
          {"ready", id_or_zero(parts.ready)},
          {"buffer", id_or_zero(parts.buffer)},
          {"has_cursors", parts.has_cursors},
          {"done", done},
          {"had_producer", parts.had_producer},
          {"early_openers", parts.early_openers},
          {"descriptions", descriptions},
          {"saw_end", parts.saw_end}};
}

json queue_record(const QueueParts& parts) {
  json segments = json::array();
  for (const QueueSegment& segment : parts.segments)
    segments.push_back({id_or_zero(segment.host), id_or_zero(segment.gpu), id_or_zero(segment.filled)});
  json newcomers = json::array();
  for (const auto& [key, newcomer] : parts.newcomers)
    newcomers.push_back({key.first, key.second, newcomer.sort});
  return {{"items", id_or_zero(parts.items)},
          {"room", id_or_zero(parts.room)},
          {"segments", segments},
          {"newcomers", newcomers}};
}

json object_record(const RegistryState& state, const Object& object) {
  json record{{"ref", object.ref},     {"name", object.name},   {"kind", object.kind},
              {"users", object.users}, {"named", object.named}, {"ending", object.ending},
              {"keep", object.keep},   {"backing", nullptr},    {"holds", json::array()},
              {"parts", nullptr},      {"ring", nullptr},       {"late_writers", nullptr},
              {"departure", nullptr}};
  if (const ObjectResources* resources = object.resources.get()) {
    record["backing"] = {
        {"gpu", resources->gpu}, {"bytes", resources->bytes}, {"is_lost", resources->is_lost}};
  }
  record["has_fd"] = object.resources && object.resources->memory;
  for (const Opening* opening : object.openings) {
    const std::array<bool, 6> flags{opening->holds_name, opening->set_keep, opening->used_token,
                                    opening->produces,   opening->created,  opening->consumes};
    record["holds"].push_back({opening->client, opening->id, opening->holder,
                               id_or_zero(state.channels.buffer_of(*opening)), flags});
  }
  if (object.parts) record["parts"] = parts_record(*object.parts);
  if (object.is_part) record["is_part"] = true;
  if (object.queue) record["queue"] = queue_record(*object.queue);
  if (const auto* use = state.channels.use_of(object))
    record["ring"] = {{"channel", use->channel}, {"spoiled", use->may_be_written}};
  if (object.quarantined) record["late_writers"] = state.quarantine.late_writers_of(object);
  if (const auto* departure = state.unrecorded.departure_from(object))
    record["departure"] = {{"who", departure->who}, {"ending", departure->ending}};
  return record;
}

// Null for what has gone.
json registry_record(const RegistryState& state, Section section, std::uint64_t id) {
  if (section == Section::lost_names) return state.objects.lost_names().all();
  const auto& objects = state.objects.all();
  const auto& tokens = state.tokens.all();
  const auto& clients = state.clients.all();
  if (section == Section::objects && objects.contains(id)) return object_record(state, objects.at(id));
  if (section == Section::tokens && tokens.contains(id)) return tokens.at(id).object->id();
  if (section == Section::clients && clients.contains(id))
    return {{"who", clients.at(id).who}, {"nameplate", clients.at(id).client_entry}};
  return nullptr;
}

// All but its links to other objects, which may not be there yet.
Object read_object(const json& record, const AttachMemory& attach_memory) {
  Object object;
  record.at("ref").get_to(object.ref);
  record.at("name").get_to(object.name);
  record.at("kind").get_to(object.kind);
  record.at("users").get_to(object.users);
  record.at("ending").get_to(object.ending);
  object.named = record.at("named").get<bool>();
  object.keep = record.at("keep").get<bool>();
  object.is_part = has_value(record, "is_part");
  if (has_value(record, "backing")) {
    ObjectResources resources;
    record.at("backing").at("gpu").get_to(resources.gpu);
    record.at("backing").at("bytes").get_to(resources.bytes);
    record.at("backing").at("is_lost").get_to(resources.is_lost);
    object.resources = record.at("has_fd") ? attach_memory(object.id(), std::move(resources))
                                           : std::make_shared<const ObjectResources>(std::move(resources));
  }
  return object;
}

auto finding_in(ObjectStore& objects) {
  return [&objects](std::uint64_t id) { return id != 0 ? &objects.all().at(id) : nullptr; };
}

QueueParts read_queue(ObjectStore& objects, const json& record) {
  const auto object_with = finding_in(objects);
  QueueParts parts{.items = object_with(record.at("items")), .room = object_with(record.at("room"))};
  for (const json& ids : record.at("segments"))
    parts.segments.push_back({object_with(ids.at(0)), object_with(ids.at(1)), object_with(ids.at(2))});
  for (const json& entry : record.at("newcomers"))
    parts.newcomers[{entry.at(0), entry.at(1)}] = QueueStore::newcomer_at(Clock::now(), entry.at(2));
  return parts;
}

ChannelParts read_parts(ObjectStore& objects, const json& record) {
  const auto object_with = finding_in(objects);
  ChannelParts parts{.shape = record.at("shape"),
                     .ready = object_with(record.at("ready")),
                     .buffer = object_with(record.at("buffer")),
                     .has_cursors = record.at("has_cursors"),
                     .had_producer = record.at("had_producer"),
                     .early_openers = record.at("early_openers"),
                     .saw_end = record.at("saw_end")};
  for (std::size_t consumer = 0; consumer < proto::kMaxConsumers; ++consumer)
    parts.done.at(consumer) = object_with(record.at("done").at(consumer));
  for (const json& words : record.at("descriptions"))
    parts.descriptions[words.at(0)] = {words.at(1), words.at(2)};
  return parts;
}

void restore_links(RegistryState& state, Object& object, const json& record) {
  for (const json& entry : record.at("holds")) {
    const auto [client, id, holder, buffer, flags] =
        entry.get<std::tuple<ClientId, std::uint64_t, std::uint32_t, std::uint64_t, std::array<bool, 6>>>();
    const Opening& opening = state.clients.add_opening(
        {&object, client, id, holder, flags[0], flags[1], flags[2], flags[3], flags[4], flags[5]});
    if (buffer != 0) state.channels.link_role(opening, state.objects.all().at(buffer));
  }
  if (has_value(record, "parts"))
    object.parts = std::make_unique<ChannelParts>(read_parts(state.objects, record.at("parts")));
  if (has_value(record, "queue")) {
    object.queue = std::make_unique<QueueParts>(read_queue(state.objects, record.at("queue")));
    state.queues.restore(object);
  }
  if (has_value(record, "ring"))
    state.channels.restore_use(object, record.at("ring").at("channel"), record.at("ring").at("spoiled"));
  if (has_value(record, "late_writers"))
    state.quarantine.restore(object, record.at("late_writers").get<std::vector<ClientId>>());
  if (has_value(record, "departure"))
    state.unrecorded.restore(object, {record.at("departure").at("who"), record.at("departure").at("ending")});
}

// Whatever the last daemon died in is done again, unless its client has died too. Then a recorder may have
// joined with no opening, or a break be known only to the table.
void repair_event(RegistryState& state, Object& event, const proto::ProcessInfo& predecessor) {
  if (event.kind == proto::Kind::ipc) withdraw_handle(state, event, predecessor);
  if (state.objects.state_of(event).broken())
    state.quarantine.add(event, state.objects.state_of(event).culprit(), "broke it");
  state.table.table().issue(event.ref.slot).keep = event.keep ? 1 : 0;
  if (event.ending != proto::Health::open && !state.queues.owns(event)) state.objects.update_health(event);
}

}  // namespace

json save_registry(const RegistryState& state) {
  json saved{{"last_id", state.objects.last_id()}};
  const auto add = [&](Section section, const auto& entries) {
    json& records = saved[key_of(section)] = json::object();
    for (const auto& entry : entries)
      records[std::to_string(entry.first)] = registry_record(state, section, entry.first);
  };
  add(Section::objects, state.objects.all());
  add(Section::tokens, state.tokens.all());
  add(Section::clients, state.clients.all());
  saved[key_of(Section::lost_names)]["0"] = registry_record(state, Section::lost_names, 0);
  return saved;
}

json take_registry_changes(RegistryState& state) {
  json patch{{"last_id", state.objects.last_id()}};
  for (const auto& [section, id] : state.changes.take())
    patch[key_of(section)][std::to_string(id)] = registry_record(state, section, id);
  return patch;
}

std::vector<std::string> kept_names(const json& saved) {
  std::vector<std::string> names;
  for_each_record(saved, Section::lost_names,
                  [&](std::uint64_t /*id*/, const json& lost) { lost.get_to(names); });
  for_each_record(saved, Section::objects, [&](std::uint64_t /*id*/, const json& record) {
    if (record.at("keep") && record.at("named")) names.push_back(record.at("name"));
  });
  return names;
}

void restore_registry(RegistryState& state, const json& saved, const AttachMemory& attach_memory) {
  TableAllocator::Taken taken;
  state.objects.restore_last_id(saved.at("last_id").get<std::uint64_t>() + kIdsSkipped);
  for_each_record(saved, Section::clients, [&](ClientId id, const json& record) {
    state.clients.restore(id, {record.at("who"), record.at("nameplate")});
    taken.client_entries.insert(state.clients.at(id).client_entry);
  });
  for_each_record(saved, Section::objects, [&](std::uint64_t /*id*/, const json& record) {
    state.objects.restore(read_object(record, attach_memory));
  });
  for_each_record(saved, Section::objects, [&](std::uint64_t id, const json& record) {
    Object& object = state.objects.all().at(id);
    restore_links(state, object, record);
    if (!object.is_event()) return;
    taken.slots.insert(object.ref.slot);
    for (const Opening* opening : object.openings) taken.holders.insert(opening->holder);
  });
  for_each_record(saved, Section::tokens, [&](std::uint64_t id, const json& record) {
    state.tokens.restore(id, state.objects.all().at(record.get<std::uint64_t>()), Clock::now());
  });
  for_each_record(saved, Section::lost_names, [&](std::uint64_t /*id*/, const json& names) {
    for (const json& name : names) state.objects.lost_names().add(name.get<std::string>());
  });

  state.table.free_all_but(taken);
  const proto::ProcessInfo predecessor{saved.value("pid", 0U), "cuevd"};
  std::vector<std::uint64_t> lost;
  for (auto& [id, object] : state.objects.all()) {
    if (object.is_event()) repair_event(state, object, predecessor);
    if (object.resources && object.resources->is_lost) lost.push_back(id);
  }
  for (const std::uint64_t id : lost) {
    if (Object* object = state.objects.find(id)) state.objects.remove_name_as_lost(*object);
  }
}

}  // namespace cuev::daemon
