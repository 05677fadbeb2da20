#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "client/connection/connect.hpp"
#include "client/connection/session.hpp"

namespace cuev::detail {

// This process's sessions, with lost ones that are still in use.
class SessionList {
 public:
  static SessionList& get();

  // The session with the daemon at `endpoint`, which is connected, and even started, if need be.
  std::shared_ptr<Session> connect(const Endpoint& endpoint);
  // The same, but null if no daemon listens.
  std::shared_ptr<Session> connect_if_running(const Endpoint& endpoint);

  std::vector<std::shared_ptr<Session>> all();

 private:
  static void install_fork_and_exit_steps();
  std::shared_ptr<Session> find(const std::string& socket);
  std::shared_ptr<Session> greet(const Endpoint& endpoint, support::UniqueFd socket,
                                 support::Deadline deadline);

  std::mutex mutex_;
  std::vector<std::shared_ptr<Session>> sessions_;
};

}  // namespace cuev::detail
