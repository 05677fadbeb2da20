#include "daemon/base/systemd.hpp"

#include <fcntl.h>
#include <sys/socket.h>

#include <cstring>
#include <cuev/errors.hpp>

#include "daemon/base/log.hpp"
#include "proto/socket_path.hpp"
#include "support/text.hpp"

namespace cuev::daemon::systemd {

using support::environment;

ActivatedSocket activated_socket() {
  constexpr int first_fd = 3;
  if (environment("LISTEN_PID") != std::to_string(::getpid())) return {};

  sockaddr_un address{};
  socklen_t length = sizeof address;
  int type = 0;
  socklen_t type_length = sizeof type;
  if (environment("LISTEN_FDS") != "1" ||
      ::getsockname(first_fd, reinterpret_cast<sockaddr*>(&address), &length) != 0 ||
      ::getsockopt(first_fd, SOL_SOCKET, SO_TYPE, &type, &type_length) != 0 || type != SOCK_STREAM ||
      address.sun_family != AF_UNIX || address.sun_path[0] != '/') {
    throw InvalidArgument("systemd must pass exactly one socket, a ListenStream= with an absolute path");
  }
  ::fcntl(first_fd, F_SETFD, FD_CLOEXEC);
  return {support::UniqueFd(first_fd),
          {address.sun_path, ::strnlen(address.sun_path, sizeof address.sun_path)}};
}

void notify(std::string_view state) {
  const std::string path = environment("NOTIFY_SOCKET");
  if (path.empty()) return;
  sockaddr_un address = proto::socket_address(path);
  if (path.front() == '@') address.sun_path[0] = '\0';
  const auto length = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + path.size());
  const support::UniqueFd socket(::socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  if (!socket || ::sendto(socket.get(), state.data(), state.size(), MSG_NOSIGNAL,
                          reinterpret_cast<const sockaddr*>(&address), length) < 0) {
    log::warn("cannot notify systemd at {}", support::quote(path));
  }
}

}  // namespace cuev::daemon::systemd
