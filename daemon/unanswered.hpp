#pragma once

#include <map>
#include <set>
#include <tuple>
#include <vector>

#include "daemon/registry.hpp"

namespace cuev::daemon {

// Requests whose answers are put off: opens that wait for a name, creates that wait for a GPU's worker,
// and snapshots that are being written.
class Unanswered {
 public:
  using Taken = std::vector<std::pair<ClientId, proto::Request>>;

  static constexpr std::size_t kMaxPerClient = 4096;

  void add(ClientId client, const proto::Request& request);

  std::optional<proto::Request> take(ClientId client, std::uint64_t id);
  Taken take_opens_of(const std::string& name) { return take_waiting_for(proto::Op::open, name); }
  Taken take_opens() { return take_waiting_for(proto::Op::open, std::nullopt); }
  Taken take_creates_on(const std::string& gpu) { return take_waiting_for(proto::Op::create, gpu); }
  void take_all_of(ClientId client);
  [[nodiscard]] std::vector<proto::Request> of(ClientId client) const;

  [[nodiscard]] bool empty() const { return requests_.empty(); }
  void add_to(proto::Snapshot& snapshot) const;

 private:
  // With the name or the GPU that it waits for, so that a create finds its opens without a search.
  using Key = std::tuple<proto::Op, std::string, ClientId, std::uint64_t>;

  struct Waiting {
    proto::Request request;
    Clock::time_point since;
  };

  static Key key_of(ClientId client, const proto::Request& request);
  Taken take_waiting_for(proto::Op op, const std::optional<std::string>& what);

  std::map<ClientId, std::map<std::uint64_t, Waiting>> requests_;
  std::set<Key> index_;
};

}  // namespace cuev::daemon
