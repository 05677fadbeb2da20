// The registry as records of the journal (daemon/journal.hpp), and back. A record has every field, since it
// is merged into the one before it.
#include <algorithm>
#include <nlohmann/json.hpp>

#include "daemon/registry.hpp"

namespace cuev::proto {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ProcessInfo, pid, program)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(EventRef, slot, generation, base)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RingShape, slots, slot_bytes, metadata_bytes, latest)

}  // namespace cuev::proto

namespace cuev::daemon {
namespace {

using nlohmann::json;
using proto::Health;

constexpr std::array kSectionNames{"objects", "tokens", "clients"};

// The last daemon may have given out ids that it did not live to save, and a standby may still have them.
constexpr std::uint64_t kIdsSkipped = 1000;

// Calls `visit` with the id and the record of each entry.
template <class Visit>
void for_each_in(const json& state, const char* section, Visit visit) {
  if (!state.contains(section)) return;
  for (const auto& entry : state.at(section).items()) visit(std::stoull(entry.key()), entry.value());
}

bool has(const json& record, const char* key) { return record.contains(key) && !record.at(key).is_null(); }

}  // namespace

json Registry::record_of(const Object& object) const {
  const auto id_of = [](const Object* other) { return other != nullptr ? other->id() : 0; };
  json record{{"ref", object.ref},     {"name", object.name},   {"kind", object.kind},
              {"users", object.users}, {"named", object.named}, {"ending", object.ending},
              {"keep", object.keep},   {"backing", nullptr},    {"holds", json::array()},
              {"parts", nullptr},      {"ring", nullptr},       {"late_writers", nullptr},
              {"departure", nullptr}};
  if (const Backing* backing = object.backing.get()) {
    record["backing"] = {{"gpu", backing->gpu}, {"bytes", backing->bytes}, {"is_lost", backing->is_lost}};
  }
  record["has_fd"] = object.backing && object.backing->memory;
  for (const Hold* hold : object.holds) {
    const auto role = role_buffers_.find(hold);
    const std::array<bool, 6> flags{hold->holds_name, hold->set_keep, hold->used_token,
                                    hold->produces,   hold->created,  hold->consumes};
    record["holds"].push_back(
        {hold->client, hold->id, hold->holder, role != role_buffers_.end() ? role->second->id() : 0, flags});
  }
  if (const ChannelParts* parts = object.parts.get()) {
    std::array<std::uint64_t, proto::kMaxConsumers> done{};
    std::ranges::transform(parts->done, done.begin(), id_of);
    json descriptions = json::array();
    for (const auto& [client, words] : parts->descriptions)
      descriptions.push_back({client, words.role, words.awaited});
    record["parts"] = {{"shape", parts->shape},
                       {"ready", id_of(parts->ready)},
                       {"buffer", id_of(parts->buffer)},
                       {"has_cursors", parts->has_cursors},
                       {"done", done},
                       {"had_producer", parts->had_producer},
                       {"early_openers", parts->early_openers},
                       {"descriptions", descriptions},
                       {"saw_end", parts->saw_end}};
  }
  if (const auto use = ring_uses_.find(&object); use != ring_uses_.end())
    record["ring"] = {{"channel", use->second.channel}, {"spoiled", use->second.spoiled}};
  auto* const key = const_cast<Object*>(&object);
  if (const auto entry = broken_.find(key); entry != broken_.end())
    record["late_writers"] = entry->second.late_writers;
  if (const auto entry = unrecorded_.find(key); entry != unrecorded_.end())
    record["departure"] = {{"who", entry->second.who}, {"ending", entry->second.ending}};
  return record;
}

// Null for what has gone.
json Registry::record_of(Section section, std::uint64_t id) const {
  if (section == Section::objects && objects_.contains(id)) return record_of(objects_.at(id));
  if (section == Section::tokens && tokens_.contains(id)) return tokens_.at(id).object->id();
  if (section == Section::clients && clients_.contains(id))
    return {{"who", clients_.at(id).who}, {"nameplate", clients_.at(id).client_entry}};
  return nullptr;
}

json Registry::save() const {
  json state{{"last_id", last_id_}};
  const auto add = [&](Section section, const auto& entries) {
    json& records = state[kSectionNames.at(static_cast<std::size_t>(section))] = json::object();
    for (const auto& entry : entries) records[std::to_string(entry.first)] = record_of(section, entry.first);
  };
  add(Section::objects, objects_);
  add(Section::tokens, tokens_);
  add(Section::clients, clients_);
  return state;
}

void Registry::track_changes(bool wanted) {
  changes_.reset();
  if (wanted) changes_.emplace();
}

json Registry::take_changes() {
  json patch{{"last_id", last_id_}};
  for (const auto& [section, id] : std::exchange(*changes_, {}))
    patch[kSectionNames.at(static_cast<std::size_t>(section))][std::to_string(id)] = record_of(section, id);
  return patch;
}

std::shared_ptr<const support::UniqueFd> Registry::memory_of(std::uint64_t id) const {
  const auto found = objects_.find(id);
  if (found == objects_.end() || !found->second.backing || !found->second.backing->memory) return nullptr;
  return {found->second.backing, &found->second.backing->memory};
}

void Registry::restore(const json& state, const std::function<BackingPtr(std::uint64_t, Backing)>& complete) {
  TableOwner::Taken taken;
  last_id_ = state.at("last_id").get<std::uint64_t>() + kIdsSkipped;
  for_each_in(state, "clients", [&](ClientId id, const json& record) {
    clients_.emplace(id, Client{record.at("who"), record.at("nameplate")});
    taken.client_entries.insert(clients_.at(id).client_entry);
  });
  for_each_in(state, "objects", [&](std::uint64_t id, const json& record) {
    Object& object = objects_[id];
    record.at("ref").get_to(object.ref);
    record.at("name").get_to(object.name);
    record.at("kind").get_to(object.kind);
    record.at("users").get_to(object.users);
    record.at("named").get_to(object.named);
    record.at("ending").get_to(object.ending);
    record.at("keep").get_to(object.keep);
    if (has(record, "backing")) {
      Backing backing;
      record.at("backing").at("gpu").get_to(backing.gpu);
      record.at("backing").at("bytes").get_to(backing.bytes);
      record.at("backing").at("is_lost").get_to(backing.is_lost);
      object.backing = record.at("has_fd") ? complete(id, std::move(backing))
                                           : std::make_shared<const Backing>(std::move(backing));
    }
    if (object.named) names_.emplace(object.name, &object);
  });
  for_each_in(state, "objects", [&](std::uint64_t id, const json& record) {
    Object& object = objects_.at(id);
    restore_links(object, record);
    if (!object.is_event()) return;
    taken.slots.insert(object.ref.slot);
    for (const Hold* hold : object.holds) taken.holders.insert(hold->holder);
  });
  for_each_in(state, "tokens", [&](std::uint64_t id, const json& record) {
    tokens_.emplace(id, Token{&objects_.at(record.get<std::uint64_t>()), Clock::now() + kTokenLife});
  });

  table_.free_all_but(taken);
  const proto::ProcessInfo predecessor{state.value("pid", 0U), "cuevd"};
  std::vector<std::uint64_t> lost;
  for (auto& [id, object] : objects_) {
    if (object.is_event()) mend(object, predecessor);
    if (object.backing && object.backing->is_lost) lost.push_back(id);
  }
  for (const std::uint64_t id : lost) {
    if (objects_.contains(id)) unname(objects_.at(id));
  }
}

void Registry::restore_links(Object& object, const json& record) {
  const auto object_with = [&](std::uint64_t id) { return id != 0 ? &objects_.at(id) : nullptr; };
  for (const json& entry : record.at("holds")) {
    const auto [client, id, holder, buffer, flags] =
        entry.get<std::tuple<ClientId, std::uint64_t, std::uint32_t, std::uint64_t, std::array<bool, 6>>>();
    const Hold restored{&object,  client,   id,       holder,   flags[0],
                        flags[1], flags[2], flags[3], flags[4], flags[5]};
    Hold* hold = object.holds.emplace_back(&clients_.at(client).holds.emplace(id, restored).first->second);
    if (buffer == 0) continue;
    role_buffers_.emplace(hold, object_with(buffer));
    ring_uses_[object_with(buffer)].roles.push_back(hold);
  }
  if (has(record, "parts")) {
    const json& parts = record.at("parts");
    object.parts = std::make_unique<ChannelParts>(ChannelParts{.shape = parts.at("shape"),
                                                               .ready = object_with(parts.at("ready")),
                                                               .buffer = object_with(parts.at("buffer")),
                                                               .has_cursors = parts.at("has_cursors"),
                                                               .had_producer = parts.at("had_producer"),
                                                               .early_openers = parts.at("early_openers"),
                                                               .saw_end = parts.at("saw_end")});
    for (std::size_t consumer = 0; consumer < proto::kMaxConsumers; ++consumer)
      object.parts->done.at(consumer) = object_with(parts.at("done").at(consumer));
    for (const json& words : parts.at("descriptions"))
      object.parts->descriptions[words.at(0)] = {words.at(1), words.at(2)};
  }
  if (has(record, "ring")) {
    record.at("ring").at("channel").get_to(ring_uses_[&object].channel);
    record.at("ring").at("spoiled").get_to(ring_uses_[&object].spoiled);
  }
  if (has(record, "late_writers")) record.at("late_writers").get_to(broken_[&object].late_writers);
  if (has(record, "departure"))
    unrecorded_[&object] = {record.at("departure").at("who"), record.at("departure").at("ending")};
}

// Whatever the last daemon died in is done again, unless its client has died too. Then a recorder may have
// joined with no hold, or a break be known only to the table.
void Registry::mend(Object& event, const proto::ProcessInfo& predecessor) {
  if (event.kind == proto::Kind::ipc) lose_handle(event, predecessor);
  if (state_of(event).broken()) quarantine(event, state_of(event).culprit(), "broke it");
  table_.table().issue(event.ref.slot).keep = event.keep ? 1 : 0;
  if (event.ending != Health::open) update_health(event);
}

}  // namespace cuev::daemon
