// systemd's two small protocols, spoken directly so that cuevd does not need libsystemd at run time.
#pragma once

#include <string>
#include <string_view>

#include "support/unique_fd.hpp"

namespace cuev::daemon::systemd {

struct ActivatedSocket {
  support::UniqueFd fd;  // invalid unless systemd passed a socket
  std::string path;
};

ActivatedSocket activated_socket();

// Sends `state` to `$NOTIFY_SOCKET`, if that is set.
void notify(std::string_view state);

}  // namespace cuev::daemon::systemd
