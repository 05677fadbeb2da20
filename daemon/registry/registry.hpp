#pragma once

#include "daemon/registry/registry_state.hpp"

namespace cuev::daemon {

// Creates, opens and closes objects for clients. It knows nothing of sockets or CUDA. A call that throws has
// changed nothing.
class Registry {
 public:
  Registry(TableAllocator& table, Liveness alive) : state_(table, std::move(alive)) {}

  // For event_breaks.hpp, registry_records.hpp and snapshot_builder.hpp.
  RegistryState& state() { return state_; }
  [[nodiscard]] const RegistryState& state() const { return state_; }

  void add_client(ClientId client, proto::ProcessInfo who) { state_.clients.add(client, std::move(who)); }
  void remove_client(ClientId client);

  // Settles a create whose name is taken, by opening it or throwing. None means that it needs a new object.
  std::optional<Response> create_existing(ClientId client, const proto::Request& request);
  Response create(ClientId client, const proto::Request& request, ResourcesPtr resources);

  // None if there is no such object.
  std::optional<Response> open(ClientId client, const proto::Request& request);

  void close(ClientId client, std::uint64_t opening, bool linger);

  // Undoes a create or an open whose answer the client never took, and puts back the token that it used.
  void cancel(ClientId client, std::uint64_t opening, std::uint64_t token, Clock::time_point now);

  std::uint64_t share(ClientId client, std::uint64_t opening, Clock::time_point now);
  void remove(std::string_view name);

  // Expires tokens, ends events that nobody is left to record, keeps broken events released, and frees their
  // slots once that is safe.
  void tick(Clock::time_point now);

  // Null if there is no such object, or it has none.
  SharedFd memory_of(std::uint64_t id);

  [[nodiscard]] std::size_t client_count() const { return state_.clients.all().size(); }
  [[nodiscard]] std::size_t object_count() const { return state_.objects.all().size(); }

 private:
  Object& find_to_join(const proto::Request& request);
  Response join_as_producer(ClientId client, const proto::Request& request);
  Response join_as_consumer(ClientId client, const proto::Request& request, ResourcesPtr resources);
  void check_can_open(ClientId client, const proto::Request& request);
  Response add_opening(ClientId client, const proto::Request& request, Object& object);
  void release(Opening& opening, Leaving how);
  void leave_event(const Opening& opening, Leaving how);

  RegistryState state_;
};

}  // namespace cuev::daemon
