#include "driver/files.hpp"

#include <unistd.h>

#include <fstream>

#include "support/text.hpp"

namespace cuev::driver {

namespace {

std::string users_prefix() { return support::concat("cuda.shm.", std::hex, ::geteuid(), '.'); }

}  // namespace

std::optional<std::filesystem::path> file_named(const std::string& name) {
  if (!name.starts_with(users_prefix()) || name.find('/') != std::string::npos) return std::nullopt;
  return std::filesystem::path(kFilesFolder) / name;
}

std::map<std::filesystem::path, ino_t> mapped_files() {
  std::map<std::filesystem::path, ino_t> files;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    std::string skipped;
    ino_t inode = 0;
    std::string path;
    std::istringstream(line) >> skipped >> skipped >> skipped >> skipped >> inode >> path;
    const auto file = file_named(std::filesystem::path(path).filename());
    if (file && !line.ends_with("(deleted)")) files.emplace(*file, inode);
  }
  return files;
}

std::vector<std::filesystem::path> files_of(pid_t pid) {
  const std::string prefix = support::concat(users_prefix(), std::hex, pid, '.');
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
