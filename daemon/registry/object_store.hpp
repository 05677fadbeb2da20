#pragma once

#include <functional>
#include <string_view>
#include <unordered_map>

#include "daemon/registry/change_set.hpp"
#include "daemon/registry/lost_names.hpp"
#include "daemon/registry/object.hpp"
#include "daemon/registry/table_allocator.hpp"

namespace cuev::daemon {

// Owns the objects and their names. An object goes once it has no name, opening or user, and is out of
// quarantine.
class ObjectStore {
 public:
  using ById = std::unordered_map<std::uint64_t, Object>;
  using ByName = std::unordered_map<std::string_view, Object*>;

  // `on_free` is called just before an object goes.
  ObjectStore(TableAllocator& table, ChangeSet& changes, std::function<void(const Object&)> on_free)
      : table_(table), changes_(changes), on_free_(std::move(on_free)) {}

  // With no name, it makes one up.
  Object& add(proto::Kind kind, const std::optional<std::string>& name, ResourcesPtr resources);

  // Tokens take their ids from the same sequence.
  std::uint64_t next_id() { return ++last_id_; }
  [[nodiscard]] std::uint64_t last_id() const { return last_id_; }

  [[nodiscard]] const ById& all() const { return objects_; }
  ById& all() { return objects_; }
  [[nodiscard]] const ByName& names() const { return names_; }
  [[nodiscard]] const LostNames& lost_names() const { return lost_names_; }
  LostNames& lost_names() { return lost_names_; }
  Object* find(std::uint64_t id);

  // For an id from a client. Null if it is another daemon's, or only a quarantine keeps the object.
  Object* find_in_table(std::uint64_t table, std::uint64_t id);

  // What the table says.
  [[nodiscard]] proto::EventState state_of(const Object& event) const { return {table_.table(), event.ref}; }
  [[nodiscard]] proto::HolderEntry& holder_of(const Opening& opening) const {
    return table_.table().holder(opening.holder);
  }
  [[nodiscard]] bool has_recorder(const Object& event) const;

  void mark_changed(const Object& object) { changes_.mark(ChangeSet::Section::objects, object.id()); }
  void set_keep(Object& object, bool keep);
  [[nodiscard]] bool has_ever_kept() const { return has_ever_kept_; }

  // The owner becomes its user, and it goes by the owner's name.
  void make_part_of(const Object& owner, Object& part, std::string_view role);

  // Ends the event as its `ending` says, unless it has a recorder.
  void update_health(const Object& event);

  // The name goes with the last opening that holds it, unless the object is kept.
  void give_up_name(Opening& opening);
  void drop_name(Object& object);

  // These four may free the object.
  void remove_name(Object& object);
  void remove_name_as_lost(Object& object);
  void drop_user(Object* object);
  void free_if_unused(Object& object);

  // For a successor.
  void restore(Object object);
  void restore_last_id(std::uint64_t id) { last_id_ = id; }

 private:
  [[nodiscard]] std::string make_up_name(std::uint64_t id) const;

  TableAllocator& table_;
  ChangeSet& changes_;
  std::function<void(const Object&)> on_free_;
  std::uint64_t last_id_ = 0;
  ById objects_;
  ByName names_;
  LostNames lost_names_{changes_};
  bool has_ever_kept_ = false;
};

// Such as "an ipc event on GPU-1234".
std::string description_of(const Object& object);

}  // namespace cuev::daemon
