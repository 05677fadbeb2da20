#pragma once

#include <map>
#include <unordered_map>

#include "proto/snapshot.hpp"

namespace cuev::daemon {

// A snapshot that is copied in steps, between which objects and clients come and go.
struct SnapshotDraft {
  struct Part {
    std::uint64_t channel;
    bool is_ready;
  };

  // Joins the rows up, and leaves out channels that were caught half made. It needs nothing of the daemon's.
  proto::Snapshot finish() &&;

  proto::Snapshot snapshot = {};
  std::map<std::uint64_t, proto::Snapshot::Client> clients = {};
  std::unordered_map<std::uint64_t, Part> parts = {};  // by object
  std::size_t buckets = 0;                             // of the registry's objects
  std::size_t next_bucket = 0;
};

}  // namespace cuev::daemon
