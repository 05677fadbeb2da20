#pragma once

#include <map>
#include <set>
#include <tuple>
#include <vector>

#include "daemon/base/response.hpp"
#include "proto/snapshot.hpp"

namespace cuev::daemon {

// The event or the buffer that a request makes. Null if it makes none.
const proto::Create* create_in(const proto::Request& request);

// Requests whose answers are deferred: opens that wait for a name, creates that wait for a GPU's worker,
// and snapshots that are being written.
class PendingRequests {
 public:
  using List = std::vector<std::pair<ClientId, proto::Request>>;

  static constexpr std::size_t kMaxPerClient = 4096;

  void add(ClientId client, const proto::Request& request);

  std::optional<proto::Request> take(ClientId client, std::uint64_t id);
  List take_opens_of(const std::string& name) { return take_waiting_for(Awaited::name, name); }
  List take_opens() { return take_waiting_for(Awaited::name, std::nullopt); }
  List take_creates_on(const std::string& gpu) { return take_waiting_for(Awaited::gpu, gpu); }
  void take_all_of(ClientId client);
  [[nodiscard]] std::vector<proto::Request> of(ClientId client) const;

  [[nodiscard]] bool empty() const { return requests_.empty(); }
  void add_to(proto::Snapshot& snapshot) const;

 private:
  enum class Awaited { name, gpu, snapshot };

  // With the name or the GPU that it waits for, so that a create finds its opens without a search.
  using Key = std::tuple<Awaited, std::string, ClientId, std::uint64_t>;

  struct Waiting {
    proto::Request request;
    Clock::time_point since;
  };

  static Key key_of(ClientId client, const proto::Request& request);
  List take_waiting_for(Awaited awaited, const std::optional<std::string>& what);

  std::map<ClientId, std::map<std::uint64_t, Waiting>> requests_;
  std::set<Key> index_;
};

}  // namespace cuev::daemon
