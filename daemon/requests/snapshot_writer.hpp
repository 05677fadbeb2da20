#pragma once

#include <boost/asio/io_context.hpp>
#include <boost/asio/thread_pool.hpp>

#include "daemon/registry/snapshot_builder.hpp"

namespace cuev::daemon {

// Writes snapshots without holding up the socket's thread. That one only copies, in steps with other requests
// between them, and the background thread does the rest.
class SnapshotWriter {
 public:
  static constexpr std::size_t kMaxAtOnce = 16;

  struct Job {
    std::uint64_t request;
    std::function<void(proto::Snapshot&)> add_rows;  // those that are not the registry's
    std::function<void(const Response&)> done;       // both run on the socket's thread
  };

  SnapshotWriter(boost::asio::io_context& io, boost::asio::thread_pool& background,
                 const RegistryState& registry)
      : io_(io), background_(background), registry_(registry) {}

  // Throws `LimitExceeded`.
  void require_room() const;
  void start(Job job);

 private:
  void step(Job job, SnapshotBuilder builder);
  void end(const Job& job, const Response& response);

  boost::asio::io_context& io_;
  boost::asio::thread_pool& background_;
  const RegistryState& registry_;
  std::size_t running_ = 0;
};

}  // namespace cuev::daemon
