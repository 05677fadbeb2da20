#include "tests/chaos/checks.hpp"

#include <filesystem>
#include <fstream>
#include <thread>

#include "support/deadline.hpp"

namespace cuev::chaos {

std::set<std::string> shared_files() {
  std::set<std::string> files;
  std::error_code closed;
  for (const auto& fd : std::filesystem::directory_iterator("/proc/self/fd")) {
    const std::string target = std::filesystem::read_symlink(fd, closed);
    if (target.starts_with("/memfd:cuev-"))
      files.insert(support::format("descriptor {}{}", fd.path().filename().native(), target));
  }
  std::ifstream maps("/proc/self/maps");
  for (std::string range, mode, offset, device, rest;
       std::getline(maps >> range >> mode >> offset >> device, rest);) {
    if (rest.find("memfd:") != std::string::npos) files.insert("mapping" + rest);
  }
  return files;
}

void expect_no_leak(std::size_t most_files) {
  using namespace std::chrono_literals;
  for (const support::Deadline patience(20s); shared_files().size() > most_files;
       std::this_thread::sleep_for(10ms)) {
    if (!patience.passed()) continue;
    std::string list;
    for (const auto& file : shared_files()) list += "\n  " + file;
    fail("this process still has:" + list);
  }
}

}  // namespace cuev::chaos
