#pragma once

#include "daemon/registry/registry_state.hpp"

namespace cuev::daemon {

// Who sent a request that opens something.
struct Requester {
  ClientId client;
  std::uint64_t request;  // its id, which names the opening
  std::uint32_t version = proto::kVersion;
};

// Creates, opens and closes objects for clients. It knows nothing of sockets or CUDA. A call that throws has
// changed nothing, except that a queue's loss is reported only once.
class Registry {
 public:
  Registry(TableAllocator& table, Liveness alive) : state_(table, std::move(alive)) {}

  // For what needs only some of the parts, such as breaking an event, saving, and taking a snapshot.
  RegistryState& state() { return state_; }
  [[nodiscard]] const RegistryState& state() const { return state_; }

  void add_client(ClientId client, proto::ProcessInfo who) { state_.clients.add(client, std::move(who)); }
  void remove_client(ClientId client);

  // For a registry that has outlasted them. Tokens go too, and so do channels and queues that lack memory.
  void remove_all_clients(Clock::time_point now);

  // Settles a create whose name is taken, by opening it or throwing. None means that it needs a new object.
  std::optional<Response> create_existing(const Requester& from, const proto::Create& create);
  Response create(const Requester& from, const proto::Create& create, ResourcesPtr resources);

  // Throws `AlreadyExists` unless a new channel can have the name.
  void check_channel_name(const std::optional<std::string>& name);
  Response create_channel(const Requester& from, const proto::CreateChannel& create, ResourcesPtr ring);

  // The same two steps as for an event or a buffer.
  std::optional<Response> open_existing_queue(const Requester& from, const proto::CreateQueue& create);
  Response create_queue(const Requester& from, const proto::CreateQueue& create, ResourcesPtr control);
  std::uint32_t attach_segment(ClientId client, const proto::AttachSegment& attach);
  void take_role(ClientId client, const proto::TakeRole& role);

  // None if there is no such object.
  std::optional<Response> open(const Requester& from, const proto::OpenByName& open);
  std::optional<Response> open(const Requester& from, const proto::OpenById& open);

  Response join_as_producer(const Requester& from, const proto::JoinAsProducer& join);
  Response join_as_consumer(const Requester& from, const proto::JoinAsConsumer& join, ResourcesPtr resources);

  void close(ClientId client, std::uint64_t opening, bool linger);

  // Undoes a create or an open whose answer the client never took, and puts back the token that it used.
  void cancel(ClientId client, std::uint64_t opening, std::uint64_t token, Clock::time_point now);

  std::uint64_t share(ClientId client, std::uint64_t opening, Clock::time_point now);
  void revoke(const proto::Revoke& revoke);
  void remove(std::string_view name);

  // Expires tokens, ends events that nobody is left to record, keeps broken events released, and frees their
  // slots once that is safe.
  void tick(Clock::time_point now);

  // Null if there is no such object, or it has none.
  SharedFd memory_of(std::uint64_t id);

  [[nodiscard]] std::size_t client_count() const { return state_.clients.all().size(); }
  [[nodiscard]] std::size_t object_count() const { return state_.objects.all().size(); }
  [[nodiscard]] bool empty() const {
    return object_count() == 0 && state_.objects.lost_names().all().empty();
  }

 private:
  struct OpeningOptions {
    bool recorder = false;
    bool created = false;
    bool keep = false;
    std::uint64_t token = 0;
  };

  void check_can_open(const Requester& from, proto::Kind kind);
  Response add_opening(const Requester& from, Object& object, OpeningOptions options);
  void release(Opening& opening, Leaving how);
  void leave_event(const Opening& opening, Leaving how);

  RegistryState state_;
};

}  // namespace cuev::daemon
