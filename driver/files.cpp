#include "driver/files.hpp"

#include <unistd.h>

#include <fstream>

#include "support/format.hpp"

namespace cuev::driver {

namespace {

std::string users_prefix() { return support::format("cuda.shm.{:x}.", ::geteuid()); }

}  // namespace

std::optional<std::filesystem::path> file_named(const std::string& name) {
  if (!name.starts_with(users_prefix()) || name.find('/') != std::string::npos) return std::nullopt;
  return std::filesystem::path(kFilesFolder) / name;
}

std::set<std::filesystem::path> mapped_files() {
  std::set<std::filesystem::path> files;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    const auto file = file_named(line.substr(line.rfind('/') + 1));
    if (file && !line.ends_with("(deleted)")) files.insert(*file);
  }
  return files;
}

std::vector<std::filesystem::path> files_of(pid_t pid) {
  const std::string prefix = support::format("{}{:x}.", users_prefix(), pid);
  std::vector<std::filesystem::path> files;
  std::error_code no_folder;
  for (const auto& entry : std::filesystem::directory_iterator(kFilesFolder, no_folder)) {
    if (entry.path().filename().native().starts_with(prefix)) files.push_back(entry.path());
  }
  return files;
}

void remove_files_of(pid_t pid) {
  for (const auto& file : files_of(pid)) ::unlink(file.c_str());
}

}  // namespace cuev::driver
