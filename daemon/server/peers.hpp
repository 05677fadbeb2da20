#pragma once

#include <map>

#include "daemon/socket/connection.hpp"

namespace cuev::daemon {

// The process at the other end of a connection. It is a client once its hello has been answered.
struct Peer {
  std::shared_ptr<Connection> connection;
  ucred who{};
  bool greeted = false;
  bool locked = false;  // it has taken its process lock, which from then on alone says if it lives
  std::uint64_t last_request = 0;
  std::uint64_t handled_before = 0;  // by the last daemon, which may have left those requests in the socket
};

struct Peers {
  std::map<ClientId, Peer> by_id;
  ClientId last_id = 0;
};

}  // namespace cuev::daemon
