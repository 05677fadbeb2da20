#include "client/dial.hpp"

#include <sys/stat.h>

#include <filesystem>
#include <thread>

#include "client/interrupts.hpp"
#include "client/launcher.hpp"
#include "proto/rendezvous.hpp"
#include "proto/wire.hpp"
#include "support/standard_fds.hpp"
#include "support/system_error.hpp"

namespace cuev::detail {
namespace {

using namespace std::chrono_literals;
using support::concat;
using support::quote;
using support::UniqueFd;

void require_same_user(const std::string& path, uid_t daemon_user) {
  if (daemon_user != ::geteuid())
    throw InvalidArgument(proto::other_user_message(path, daemon_user, ::geteuid()));
}

// The socket's owner, or its folder's if that is closed to us too.
uid_t owner_of(const std::filesystem::path& path) {
  struct stat status {};
  if (::stat(path.c_str(), &status) == 0 || ::stat(path.parent_path().c_str(), &status) == 0)
    return status.st_uid;
  return ::geteuid();
}

// Returns an invalid socket if it lost the race to another daemon, which may itself be starting or leaving.
UniqueFd start_daemon(const std::string& path, support::Deadline deadline) {
  std::vector<std::string> unset{"NOTIFY_SOCKET", "LISTEN_PID", "LISTEN_FDS", "LISTEN_FDNAMES"};
  // It will serve processes that see other GPUs; but a Slurm job may use only its own.
  if (!proto::under_slurm()) unset.emplace_back("CUDA_VISIBLE_DEVICES");
  DaemonRun run({"--detach", "--socket", path, "--idle-exit", "60", "--log-level", "off"}, unset);

  // The pipe alone would not do: a child forked by another thread may be holding it open.
  for (bool ended = false; !ended && !deadline.passed();) {
    ended = run.read_output(20ms);
    if (UniqueFd socket = try_dial(path)) return socket;
    Interrupts::check();
  }
  if (const auto lines = run.lines(); !lines.empty()) {
    throw DaemonLost(concat("cannot start a daemon on ", quote(path), ": ", lines.back()));
  }
  return {};
}

}  // namespace

UniqueFd try_dial(const std::string& path) {
  const sockaddr_un address = proto::socket_address(path);
  proto::check_default_folder(path);
  const support::StandardFdsFilled filled;
  UniqueFd socket(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!socket) support::throw_errno("create a socket");
  if (::connect(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0) {
    require_same_user(path, proto::peer_of(socket.get()).uid);
    return socket;
  }
  const int error = errno;
  if (error == ENOENT || error == ECONNREFUSED || error == EAGAIN) return {};
  if (error == EACCES) require_same_user(path, owner_of(path));
  throw InvalidArgument(concat("cannot connect to ", quote(path), ": ",
                               std::generic_category().message(error), "; check the socket's path"));
}

UniqueFd dial(const std::string& path, support::Deadline deadline) {
  const bool autostart = support::environment("CUEV_AUTOSTART") != "0";
  for (auto pause = 2ms;; pause = std::min(2 * pause, 100ms)) {
    UniqueFd socket = try_dial(path);
    if (!socket && autostart) socket = start_daemon(path, deadline);
    if (socket) return socket;
    if (deadline.passed()) {
      throw DaemonLost(concat("no daemon listens on ", quote(path),
                              autostart ? ", and none started in time; run cuevd by hand to see why"
                                        : "; start cuevd, or unset CUEV_AUTOSTART"));
    }
    std::this_thread::sleep_for(deadline.left(pause));
    Interrupts::check();
  }
}

}  // namespace cuev::detail
