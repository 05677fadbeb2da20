// The files that the driver keeps under /dev/shm for a process that exports events.
// They go when its context is released, and otherwise stay for good.
#pragma once

#include <sys/types.h>

#include <filesystem>
#include <vector>

namespace cuev::driver {

std::vector<std::filesystem::path> files_of(pid_t pid);

// Only for a process that has ended.
void remove_files_of(pid_t pid);

}  // namespace cuev::driver
