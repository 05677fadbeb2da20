// A cuevd that a client starts for a GPU which the daemon cannot use. It has that client's variables, device
// cgroup and container, makes the daemon's events and buffers on that GPU, and keeps the events.
#pragma once

#include <string>

namespace cuev::daemon {

// Returns once the daemon has gone, or has had no use for it for a while.
void help_with_gpu(const std::string& socket, const std::string& gpu);

}  // namespace cuev::daemon
