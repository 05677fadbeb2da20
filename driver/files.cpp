#include "driver/files.hpp"

#include <unistd.h>

#include "support/text.hpp"

namespace cuev::driver {

std::vector<std::filesystem::path> files_of(pid_t pid) {
  const std::string prefix = support::concat("cuda.shm.", std::hex, ::geteuid(), '.', pid, '.');
  std::vector<std::filesystem::path> files;
  std::error_code no_folder;
  for (const auto& entry : std::filesystem::directory_iterator("/dev/shm", no_folder)) {
    if (entry.path().filename().native().starts_with(prefix)) files.push_back(entry.path());
  }
  return files;
}

void remove_files_of(pid_t pid) {
  for (const auto& file : files_of(pid)) ::unlink(file.c_str());
}

}  // namespace cuev::driver
