#include "daemon/registry/object_store.hpp"

#include <algorithm>

#include "daemon/base/log.hpp"
#include "support/format.hpp"
#include "support/text.hpp"

namespace cuev::daemon {

using proto::Health;
using proto::Kind;

std::string description_of(const Object& object) {
  if (object.kind == Kind::counter) return "a counter";
  if (object.kind == Kind::channel || object.kind == Kind::queue)
    return support::format("a {}", name_of(object.kind));
  const ObjectResources& resources = *object.resources;
  if (object.kind == Kind::ipc) return support::format("an ipc event on {}", resources.gpu);
  return support::format("a buffer of {} bytes on {}", resources.bytes,
                         resources.gpu.empty() ? "the host" : resources.gpu);
}

Object& ObjectStore::add(Kind kind, const std::optional<std::string>& name, ResourcesPtr resources) {
  const std::uint64_t id = next_id();
  const auto ref = noun(kind) == "event" ? table_.take_slot(id) : proto::EventRef{.generation = id};
  if (kind == Kind::ipc) {
    table_.table().handle(ref.slot) = resources->handle;
    if (!resources->exported_event)
      table_.table().issue(ref.slot).handle_state = proto::HandleState::withdrawn;
  }

  Object& object = objects_[id];
  object.ref = ref;
  object.name = name ? *name : make_up_name(id);
  object.resources = std::move(resources);
  object.kind = kind;

  names_.emplace(object.name, &object);
  lost_names_.forget(object.name);
  if (log::enabled(log::Level::debug)) {
    log::debug("created {}, {}", support::quote(object.name), description_of(object));
  }
  return object;
}

std::string ObjectStore::make_up_name(std::uint64_t id) const {
  std::string name = support::format("unnamed/{:x}-{}", table_.id() & 0xffffff, id);
  while (names_.contains(name)) name += '+';
  return name;
}

void ObjectStore::restore(Object object) {
  const std::uint64_t id = object.id();
  Object& stored = objects_.emplace(id, std::move(object)).first->second;
  if (stored.named) names_.emplace(stored.name, &stored);
  has_ever_kept_ = has_ever_kept_ || stored.keep;
}

Object* ObjectStore::find(std::uint64_t id) {
  const auto found = objects_.find(id);
  return found != objects_.end() ? &found->second : nullptr;
}

Object* ObjectStore::find_in_table(std::uint64_t table, std::uint64_t id) {
  Object* object = table == table_.id() ? find(id) : nullptr;
  return object != nullptr && (object->in_use() || object->named) ? object : nullptr;
}

bool ObjectStore::has_recorder(const Object& event) const {
  return std::ranges::any_of(event.openings,
                             [&](const Opening* opening) { return holder_of(*opening).recorder != 0; });
}

void ObjectStore::set_keep(Object& object, bool keep) {
  mark_changed(object);
  object.keep = keep;
  has_ever_kept_ = has_ever_kept_ || keep;
  if (object.is_event()) table_.table().issue(object.ref.slot).keep = keep ? 1 : 0;
  if (object.ending == Health::closed) update_health(object);
}

void ObjectStore::make_part_of(const Object& owner, Object& part, std::string_view role) {
  drop_name(part);
  part.name = support::format("{}#{}", owner.name, role);
  part.is_part = true;
  ++part.users;
  if (part.is_event()) table_.table().issue(part.ref.slot).in_channel = 1;
}

void ObjectStore::update_health(const Object& event) {
  const Health ending = event.keep && event.ending == Health::closed ? Health::open : event.ending;
  state_of(event).end_without_recorder(ending, [&] { return has_recorder(event); });
}

void ObjectStore::give_up_name(Opening& opening) {
  opening.holds_name = false;
  Object& object = *opening.object;
  mark_changed(object);
  const auto holds_name = [](const Opening* other) { return other->holds_name; };
  if (!object.keep && std::ranges::none_of(object.openings, holds_name)) drop_name(object);
}

void ObjectStore::drop_name(Object& object) {
  mark_changed(object);
  if (object.named) names_.erase(object.name);
  object.named = false;
}

void ObjectStore::remove_name(Object& object) {
  set_keep(object, false);
  drop_name(object);
  free_if_unused(object);
}

void ObjectStore::remove_name_as_lost(Object& object) {
  if (object.keep && object.named) lost_names_.add(object.name);
  remove_name(object);
}

void ObjectStore::drop_user(Object* object) {
  if (object == nullptr) return;
  --object->users;
  free_if_unused(*object);
}

void ObjectStore::free_if_unused(Object& object) {
  mark_changed(object);
  if (object.in_use() || object.named || object.quarantined) return;
  if (object.is_event()) table_.free_slot(object.ref.slot);
  const auto parts = std::move(object.parts);
  const auto queue_parts = object.queue ? object.queue->all() : std::vector<Object*>();
  on_free_(object);
  objects_.erase(object.id());
  for (Object* part : queue_parts) drop_user(part);
  if (!parts) return;
  for (Object* done : parts->done) drop_user(done);
  drop_user(parts->ready);
  drop_user(parts->buffer);
}

}  // namespace cuev::daemon
