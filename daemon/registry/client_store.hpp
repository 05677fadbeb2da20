#pragma once

#include <functional>
#include <unordered_map>

#include "daemon/registry/change_set.hpp"
#include "daemon/registry/object.hpp"
#include "daemon/registry/table_allocator.hpp"

namespace cuev::daemon {

// The two tests of proto/liveness.hpp.
struct Liveness {
  std::function<bool(ClientId)> process;
  std::function<bool(ClientId)> family;
};

// Owns the clients and their openings, and tells whether each is still there.
class ClientStore {
 public:
  struct Client {
    proto::ProcessInfo who;
    std::uint32_t client_entry;
    std::unordered_map<std::uint64_t, Opening> openings = {};
  };

  ClientStore(TableAllocator& table, ChangeSet& changes, Liveness alive)
      : table_(table), changes_(changes), alive_(std::move(alive)) {}

  void add(ClientId client, proto::ProcessInfo who);
  // Its openings must have been released.
  void remove(ClientId client);
  void restore(ClientId id, Client client) { clients_.emplace(id, std::move(client)); }

  [[nodiscard]] const std::unordered_map<ClientId, Client>& all() const { return clients_; }
  [[nodiscard]] bool contains(ClientId client) const { return clients_.contains(client); }
  Client& at(ClientId client) { return clients_.at(client); }
  [[nodiscard]] const proto::ProcessInfo& who(ClientId client) const { return clients_.at(client).who; }

  // Adds it to its client and to its object.
  Opening& add_opening(const Opening& opening);
  Opening* find_opening(ClientId client, std::uint64_t id);

  // News of a close or a death may still be on its way, so these ask the table and the kernel.
  [[nodiscard]] bool is_closing(const Opening& opening) const;
  [[nodiscard]] bool has_left(const Opening& opening) const;
  [[nodiscard]] bool family_is_alive(ClientId client) const { return alive_.family(client); }

  // `closed` or `lost`.
  [[nodiscard]] proto::Health ending_of(const Opening& opening, Leaving how) const;

 private:
  TableAllocator& table_;
  ChangeSet& changes_;
  Liveness alive_;
  std::unordered_map<ClientId, Client> clients_;
};

}  // namespace cuev::daemon
