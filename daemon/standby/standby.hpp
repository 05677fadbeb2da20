// A daemon that a client started is ended with that client's domain (proto/domain.hpp). So each other domain
// with a client has a standby: a cuevd that holds a copy of every descriptor that the daemon has. The table,
// the socket and the connections thus stay open when the daemon dies, and one standby carries on from the
// journal. Clients take no part in that.
#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>

#include "support/unique_fd.hpp"

namespace cuev::daemon {

// A dead daemon's descriptors, with its journal locked.
class InheritedFds {
 public:
  static constexpr const char* kTable = "table";
  static constexpr const char* kListener = "listener";
  static constexpr std::array kJournal{"journal/0", "journal/1"};

  explicit InheritedFds(std::map<std::string, support::UniqueFd> fds) : fds_(std::move(fds)) {}

  // Throws if it never arrived.
  support::UniqueFd take(const std::string& name);

  // The others are named for their records, as "objects/7" or "peers/3". A standby that was behind lacks the
  // newest, which costs only that object or connection.
  support::UniqueFd take_if_there(const std::string& name) { return std::move(fds_[name]); }

 private:
  std::map<std::string, support::UniqueFd> fds_;
};

// Waits for the daemon's end. None if it has no use for this standby.
std::optional<InheritedFds> stand_by(const std::string& socket);

}  // namespace cuev::daemon
