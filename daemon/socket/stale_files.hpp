// A scheduler ends a job's daemon with SIGKILL, and the next job has another socket. So whoever starts or
// stops cleans up after all the others in its folder.
#pragma once

#include "daemon/socket/socket_lock.hpp"

namespace cuev::daemon {

// Removes the lock files that nobody holds any more, the driver's files that they list, and their sockets.
void remove_stale_files_beside(const SocketLock& own) noexcept;

}  // namespace cuev::daemon
