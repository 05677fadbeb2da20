#pragma once

#include <map>
#include <unordered_map>

#include "daemon/registry/registry_state.hpp"
#include "proto/snapshot.hpp"

namespace cuev::daemon {

// Copies the registry into a snapshot in steps, between which objects and clients come and go.
class SnapshotBuilder {
 public:
  // Copies a few hundred objects more, so that a large snapshot holds up no request. Returns true at the end.
  bool copy_some(const RegistryState& state);

  // For the rows that are not the registry's, once the copying has ended.
  proto::Snapshot& snapshot() { return snapshot_; }

  // Links the rows, and leaves out channels that were caught half made. Any thread may do this. `ipc_limit`
  // is for the GPUs that have no row yet.
  proto::Snapshot finish(std::uint64_t ipc_limit) &&;

 private:
  struct Part {
    std::uint64_t owner;
    bool is_the_producers;
  };

  void copy(const RegistryState& state, const Object& object);

  proto::Snapshot snapshot_;
  std::map<std::uint64_t, proto::Snapshot::Client> clients_;
  std::unordered_map<std::uint64_t, Part> parts_;  // of channels, by object
  std::unordered_map<std::uint64_t, Part> queue_events_;
  std::size_t buckets_ = 0;  // of the registry's objects
  std::size_t next_bucket_ = 0;
};

}  // namespace cuev::daemon
