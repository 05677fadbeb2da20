#pragma once

#include <cstddef>
#include <string>

#include "support/unique_fd.hpp"

namespace cuev::daemon {

inline constexpr const char* kSharedMemoryFolder = "/dev/shm";

// Zeroed memory that goes with its last descriptor, as a memfd does, unless `link_memory` gives it a name.
// It is preallocated, so that a full file system is no SIGBUS later. Invalid if /dev/shm cannot spare it.
support::UniqueFd try_create_linkable_memory(std::size_t bytes);

// Returns whether the path now exists. A memfd cannot be linked, nor a file that has lost its last link.
bool link_memory(int fd, const std::string& path);

}  // namespace cuev::daemon
