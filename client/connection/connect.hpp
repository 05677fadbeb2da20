#pragma once

#include <cuev/timeout.hpp>
#include <string>

#include "support/deadline.hpp"
#include "support/unique_fd.hpp"

namespace cuev::detail {

struct Endpoint {
  std::string socket;
  Timeout timeout;

  // The same, for a call with only `left` to spend. Even one that does not wait must let the daemon answer.
  [[nodiscard]] Endpoint within(Timeout left) const {
    const auto least = std::max<std::chrono::nanoseconds>(left.duration(), std::chrono::seconds(1));
    return {socket, std::min(least, timeout.duration())};
  }
};

// Starts a daemon if nobody listens, or with CUEV_AUTOSTART=0 waits for one. Throws `DaemonLost` on failure.
support::UniqueFd connect_or_start(const std::string& path, support::Deadline deadline);

// Starts a cuevd in this process's domain, to take over if the daemon ends with its own.
void start_standby(const std::string& path, support::Deadline deadline);

}  // namespace cuev::detail
