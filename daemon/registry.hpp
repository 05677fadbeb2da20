#pragma once

#include <array>
#include <boost/container/small_vector.hpp>
#include <functional>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <set>
#include <string_view>
#include <unordered_map>

#include "daemon/backing.hpp"
#include "daemon/snapshot_draft.hpp"
#include "daemon/table_owner.hpp"
#include "support/deadline.hpp"

namespace cuev::daemon {

using ClientId = std::uint64_t;
using support::Clock;

// A reply, and whatever keeps its descriptor open until it has been sent.
struct Answer {
  proto::Reply reply;
  std::shared_ptr<const support::UniqueFd> fd = {};
  std::uint64_t used_token = 0;
};

// The daemon's state: objects, their names, and who holds them. It knows nothing of sockets or CUDA.
// A call that throws has changed nothing. registry_channels.cpp has the part about channels,
// registry_unrecorded.cpp that about events whose first recorder will not come, registry_inspection.cpp
// the part for cuevctl, and registry_journal.cpp the part for a successor.
class Registry {
 public:
  static constexpr std::chrono::minutes kTokenLife{10};
  static constexpr std::size_t kMaxTokens = 65536;
  // The kernel drops a process's locks a moment before the driver stops its GPU work.
  static constexpr std::chrono::seconds kTeardownGrace{2};

  // The two tests of proto/liveness.hpp.
  struct Liveness {
    std::function<bool(ClientId)> process;
    std::function<bool(ClientId)> family;
  };

  Registry(TableOwner& table, Liveness alive);

  void add_client(ClientId client, proto::ProcessInfo who);
  void remove_client(ClientId client);

  // Settles a create whose name is taken, by opening it or throwing. None means that it needs a new object.
  std::optional<Answer> create_existing(ClientId client, const proto::Request& request);
  Answer create(ClientId client, const proto::Request& request, BackingPtr backing);

  // None if there is no such object.
  std::optional<Answer> open(ClientId client, const proto::Request& request);

  void close(ClientId client, std::uint64_t hold, bool linger);

  // Undoes a create or an open whose answer the client never took.
  void cancel(ClientId client, const proto::Request& request, Clock::time_point now);

  // The holder has broken the event itself, having lost its CUDA context or a stream.
  void note_broken(ClientId client, std::uint64_t hold);

  // The client's own words for its part in a channel, until its last hold of that ends.
  void describe_end(ClientId client, const proto::Request& request);

  // The client has been told that the channel has ended, so to it the name now means the next one.
  void note_end_seen(ClientId client, const proto::Request& request);

  // The process that exported these `ipc` events has gone. They carry on without their handles if they can.
  void lose_exporter(const void* helper, const proto::ProcessInfo& who);

  std::uint64_t share(ClientId client, std::uint64_t hold, Clock::time_point now);
  void remove(std::string_view name);

  // Copies a few hundred objects more, so that a large snapshot holds up no request. Returns true at the end.
  bool add_some_to(SnapshotDraft& draft) const;
  void break_by_name(std::string_view name, proto::ProcessInfo who);

  // Names of that noun, or of any, which are like `missing`; as the end of a message.
  [[nodiscard]] std::string suggest(std::string_view missing, std::optional<proto::Kind> kind) const;

  // Expires tokens, ends events that nobody is left to record, keeps broken events released, and frees their
  // slots once that is safe.
  void tick(Clock::time_point now);

  // The whole state, and from then on merge patches of it.
  [[nodiscard]] nlohmann::json save() const;
  void track_changes(bool wanted);
  [[nodiscard]] bool has_changes() const { return changes_ && !changes_->empty(); }
  nlohmann::json take_changes();

  // Takes up what another daemon saved, and mends what that one left half done in the table. `complete` is to
  // give a backing the memory of the object with that id.
  void restore(const nlohmann::json& state,
               const std::function<BackingPtr(std::uint64_t, Backing)>& complete);

  // Null if there is no such object, or it has none.
  [[nodiscard]] std::shared_ptr<const support::UniqueFd> memory_of(std::uint64_t id) const;

  [[nodiscard]] std::size_t client_count() const { return clients_.size(); }
  [[nodiscard]] std::size_t object_count() const { return objects_.size(); }
  [[nodiscard]] std::size_t token_count() const { return tokens_.size(); }
  [[nodiscard]] bool has_broken_events() const { return !broken_.empty(); }

 private:
  struct Hold;
  struct Object;

  struct Description {
    std::string role;
    std::string awaited;
  };

  // A channel keeps these objects alive.
  struct ChannelParts {
    proto::RingShape shape;
    Object* ready;
    Object* buffer;
    bool has_cursors;
    std::array<Object*, proto::kMaxConsumers> done =
        {};  // by consumer index; each stays until another takes the entry
    bool had_producer = false;
    std::uint32_t early_openers = 0;
    std::map<ClientId, Description> descriptions = {};
    std::set<ClientId> saw_end = {};
  };

  // What channels have done with a buffer.
  struct RingUse {
    std::uint64_t channel = 0;  // the newest
    std::vector<const Hold*> roles;
    bool spoiled = false;
  };

  struct Object {
    proto::EventRef ref;  // `generation` is the id of any object; the rest is for events
    std::string name;
    BackingPtr backing;
    boost::container::small_vector<Hold*, 1> holds;
    std::unique_ptr<ChannelParts> parts;
    std::uint32_t users = 0;  // the tokens, channels, producers and consumers that keep it
    proto::Kind kind = proto::Kind::unknown;
    proto::Health ending = proto::Health::open;  // how the latest recorder to leave did so
    bool named = true;
    bool keep = false;

    [[nodiscard]] std::uint64_t id() const { return ref.generation; }
    [[nodiscard]] bool in_use() const { return !holds.empty() || users > 0; }
    [[nodiscard]] bool is_event() const { return proto::noun(kind) == "event"; }
    [[nodiscard]] bool has_timing() const { return is_event() && backing && backing->memory; }
  };

  struct Hold {
    Object* object;
    ClientId client;
    std::uint64_t id;
    std::uint32_t holder;
    bool holds_name : 1 = true;
    bool set_keep : 1 = false;
    bool used_token : 1 = false;
    bool produces : 1 = false;
    bool created : 1 = false;
    bool consumes : 1 = false;  // of a channel: its process has joined as a consumer
  };

  enum class Leaving { closed, gone, cancelled };

  struct Client {
    proto::ProcessInfo who;
    std::uint32_t client_entry;
    std::unordered_map<std::uint64_t, Hold> holds = {};
  };

  struct Token {
    Object* object;
    Clock::time_point expires;
  };

  struct Departure {
    proto::ProcessInfo who;
    proto::Health ending;
  };

  struct Quarantine {
    std::vector<ClientId> late_writers;
    std::optional<Clock::time_point> safe_from;
  };

  enum class Section { objects, tokens, clients };

  // Whatever changes a record of the journal must say so.
  void touch(Section section, std::uint64_t id) {
    if (changes_) changes_->emplace(section, id);
  }
  void touch(const Object& object) { touch(Section::objects, object.id()); }
  [[nodiscard]] nlohmann::json record_of(Section section, std::uint64_t id) const;
  [[nodiscard]] nlohmann::json record_of(const Object& object) const;
  void restore_links(Object& object, const nlohmann::json& record);
  void mend(Object& event, const proto::ProcessInfo& predecessor);
  void lose_handle(Object& event, proto::ProcessInfo who);

  [[nodiscard]] proto::EventState state_of(const Object& object) const {
    return {table_.table(), object.ref};
  }
  Object* find_by_name(std::string_view name);
  Object* find_by_id(std::uint64_t table, std::uint64_t id);
  std::string make_up_name(std::uint64_t id) const;
  void check_can_hold(ClientId client, const proto::Request& request) const;
  Object& add_object(const proto::Request& request, BackingPtr backing);
  Answer add_hold(ClientId client, const proto::Request& request, Object& object);
  void give_up_name(Hold& hold);
  void release(Hold& hold, Leaving how);
  void leave_event(const Hold& hold, Leaving how);
  Quarantine& quarantine(const Hold& hold, const char* cause);
  Quarantine& quarantine(Object& object, const proto::ProcessInfo& who, const char* cause);
  void set_keep(Object& object, bool keep);
  void update_health(const Object& object);
  [[nodiscard]] bool has_left(const Hold& hold) const;
  void add_token(std::uint64_t id, Object& object, Clock::time_point now);
  void drop_name(Object& object);
  void unname(Object& object);  // and frees it, if that was all that kept it

  void free_if_unused(Object& object);
  void let_go_of(Object* object);
  bool quarantine_is_over(Quarantine& quarantine, Clock::time_point now) const;

  Object& part(const proto::Request& request, std::uint64_t id, proto::Kind kind);
  void check_can_back_a_channel(const Object& buffer) const;
  std::unique_ptr<ChannelParts> find_parts(const proto::Request& request);
  void adopt(const Object& channel, Object& event, std::string_view role);
  void adopt_parts(Object& channel);
  void let_go_of_parts(const ChannelParts& parts);
  Object& channel_to_join(const proto::Request& request);
  Answer add_role(ClientId client, const proto::Request& request, Object& event, Object& buffer);
  Answer join_as_producer(ClientId client, const proto::Request& request);
  Answer join_as_consumer(ClientId client, const proto::Request& request, BackingPtr backing);
  [[nodiscard]] bool has_role(const Object& event) const;
  void leave_role(const Hold& hold, Leaving how);
  static void forget_description(const Hold& hold);
  [[nodiscard]] bool is_over_for(ClientId client, const Object& object) const;
  [[nodiscard]] bool is_spent(const Object& object) const;
  [[nodiscard]] bool gives_way(const Object& object) const;
  [[nodiscard]] bool has_lost_its_producer(const Object& object) const;

  [[nodiscard]] proto::Health ending_of(const Hold& hold, Leaving how) const;
  [[nodiscard]] bool awaits_first_recorder(const Object& object) const;
  [[nodiscard]] bool may_become_recorder(const Hold& hold) const;
  void note_unrecorded_departure(const Hold& hold, Leaving how);
  bool settle_unrecorded(Object& object, const Departure& departure);

  [[nodiscard]] proto::Snapshot::Object describe_object(const Object& object) const;
  void add_to(SnapshotDraft& draft, const Object& object) const;
  static std::vector<Object*> events_of(const Object& channel);
  Object& find_to_break(std::string_view name);

  TableOwner& table_;
  Liveness alive_;
  std::uint64_t last_id_ = 0;
  std::unordered_map<std::uint64_t, Object> objects_;
  std::unordered_map<std::string_view, Object*> names_;
  std::unordered_map<ClientId, Client> clients_;
  std::map<std::uint64_t, Token> tokens_;  // oldest first
  std::unordered_map<Object*, Quarantine> broken_;
  std::unordered_map<Object*, Departure> unrecorded_;  // events and channels whose likely recorder has left

  // Kept apart, since a pointer more in each `Object` or `Hold` costs a megabyte for 60,000 events.
  std::unordered_map<const Object*, RingUse> ring_uses_;   // by buffer
  std::unordered_map<const Hold*, Object*> role_buffers_;  // of the holds that produce or consume

  std::optional<std::set<std::pair<Section, std::uint64_t>>> changes_;
};

}  // namespace cuev::daemon
