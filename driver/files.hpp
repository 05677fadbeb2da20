// The files that the driver keeps under /dev/shm for a process that exports events.
// They go when its context is released, and otherwise stay for good.
#pragma once

#include <sys/types.h>

#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace cuev::driver {

inline constexpr const char* kFilesFolder = "/dev/shm";

std::vector<std::filesystem::path> files_of(pid_t pid);

// None unless `name` could be such a file of this user's.
std::optional<std::filesystem::path> file_named(const std::string& name);

// Those that this process has mapped.
std::set<std::filesystem::path> mapped_files();

// Only for a process that has ended.
void remove_files_of(pid_t pid);

}  // namespace cuev::driver
