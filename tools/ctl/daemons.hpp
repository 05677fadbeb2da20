// Finding the user's daemons and asking them, without becoming their client or starting one.
#pragma once

#include <cuev/client.hpp>

#include "proto/snapshot.hpp"
#include "tools/ctl/commands.hpp"

namespace cuev::ctl {

struct DaemonSnapshot {
  std::string socket;
  proto::Snapshot snapshot;
};

// Returns the reply's descriptor, if it has one. Throws the daemon's error.
support::UniqueFd send_request(const Options& options, const std::string& socket, proto::Operation operation);

proto::Snapshot snapshot(const Options& options, const std::string& socket);

// The sockets that somebody listens on: the one that was named, or else all in the default folder, this
// process's own first. Throws `DaemonLost` if there is none.
std::vector<std::string> find_sockets(const Options& options);

// If some answer and others do not, it says so on standard error and goes on.
std::vector<DaemonSnapshot> snapshot_all(const Options& options);

// The one daemon that a command on `name` means.
std::string choose_socket(const Options& options, const std::string& name);

Client connect(const Options& options, const std::string& socket);

}  // namespace cuev::ctl
