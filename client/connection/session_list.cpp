#include "client/connection/session_list.hpp"

#include <pthread.h>

#include <thread>

#include "client/process/exit.hpp"
#include "client/process/fork.hpp"
#include "proto/socket_path.hpp"

namespace cuev::detail {

SessionList& SessionList::get() {
  [[maybe_unused]] static const bool installed = (install_fork_and_exit_steps(), true);
  return PerProcess<SessionList>::get();
}

void SessionList::install_fork_and_exit_steps() {
  static SessionList* forking = nullptr;  // written under its mutex
  ::pthread_atfork(
      [] {
        SessionList& list = PerProcess<SessionList>::get();
        list.mutex_.lock();
        forking = &list;
      },
      [] { forking->mutex_.unlock(); },
      // The parent's sockets close, so that its death still closes them. Its table files stay open, since
      // closing one would drop the child's own locks on that table.
      [] {
        for (const auto& session : forking->sessions_) session->close_inherited_descriptors();
      });
  finish_work_at_exit_with([](support::Deadline deadline) {
    for (const auto& session : PerProcess<SessionList>::get().all()) session->prepare_for_exit(deadline);
  });
}

std::vector<std::shared_ptr<Session>> SessionList::all() {
  const std::lock_guard lock(mutex_);
  return sessions_;
}

std::shared_ptr<Session> SessionList::connect(const Endpoint& endpoint) {
  constexpr int attempts = 5;
  if (auto known = find(endpoint.socket)) return known;
  const support::Deadline deadline(endpoint.timeout.duration());
  for (int attempt = 1;; ++attempt) {
    auto socket = connect_or_start(endpoint.socket, deadline);
    try {
      return greet(endpoint, std::move(socket), deadline);
    } catch (const DaemonLost&) {
      // It was caught leaving, most likely.
      if (deadline.passed() || attempt == attempts) throw;
      std::this_thread::sleep_for(deadline.left(attempt * std::chrono::milliseconds(10)));
    }
  }
}

std::shared_ptr<Session> SessionList::connect_if_running(const Endpoint& endpoint) {
  if (auto known = find(endpoint.socket)) return known;
  auto socket = proto::try_connect(endpoint.socket);
  if (!socket) return nullptr;
  return greet(endpoint, std::move(socket), support::Deadline(endpoint.timeout.duration()));
}

std::shared_ptr<Session> SessionList::find(const std::string& socket) {
  const std::lock_guard lock(mutex_);
  for (const auto& session : sessions_) {
    if (session->socket() == socket && !session->lost()) return session;
  }
  return nullptr;
}

// Threads that connect at the same moment each get a session. That is harmless, and spares a lock that would
// be held across a wait.
std::shared_ptr<Session> SessionList::greet(const Endpoint& endpoint, support::UniqueFd socket,
                                            support::Deadline deadline) {
  auto session = Session::greet(endpoint.socket, std::move(socket), deadline);
  const std::lock_guard lock(mutex_);
  session->start_thread([this](const Session& ended) {
    const std::lock_guard later(mutex_);
    std::erase_if(sessions_, [&](const auto& known) { return known.get() == &ended; });
  });
  sessions_.push_back(session);
  return session;
}

}  // namespace cuev::detail
