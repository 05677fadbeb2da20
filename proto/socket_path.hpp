// Where clients and their daemon meet, and who may.
#pragma once

#include <sys/types.h>
#include <sys/un.h>

#include <string>

#include "support/unique_fd.hpp"

namespace cuev::proto {

std::string default_folder();

// The absolute path of `requested`, else of `$CUEV_SOCKET`, else of the user's default socket.
std::string socket_path(const std::string& requested);

// Throws `InvalidArgument` if the path is too long for a socket.
sockaddr_un socket_address(const std::string& path);

// The default folder is in /tmp, where anyone could have made it first. If `path` lies in it and it exists,
// throws `InvalidArgument` unless it is the user's, with mode 0700.
void check_default_folder(const std::string& path);

// Whether Slurm, PBS, LSF or Grid Engine started this process. Each job has a default socket of its own.
bool in_a_job();

support::UniqueFd make_socket();

// A connection to the user's own daemon; invalid if nobody listens.
support::UniqueFd try_connect(const std::string& path);

// Says why a client is refused, naming both users.
std::string other_user_message(const std::string& path, uid_t daemon_user, uid_t client_user);

}  // namespace cuev::proto
