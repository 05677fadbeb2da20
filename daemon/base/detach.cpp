#include "daemon/base/detach.hpp"

#include <fcntl.h>

#include <filesystem>
#include <iostream>
#include <vector>

#include "support/system_error.hpp"
#include "support/unique_fd.hpp"

namespace cuev::daemon {

void detach() {
  std::vector<int> inherited;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    inherited.push_back(std::stoi(entry.path().filename()));
  }
  for (const int fd : inherited) {
    if (fd > STDERR_FILENO) ::close(fd);
  }
  const pid_t child = ::fork();
  if (child > 0) ::_exit(0);
  if (child < 0 || ::setsid() < 0 || ::chdir("/") != 0) support::throw_errno("detach from the client");
}

void announce_readiness() {
  std::cout << "ready\n" << std::flush;
  silence_output();
}

void silence_output() {
  const support::UniqueFd null(::open("/dev/null", O_WRONLY | O_CLOEXEC));
  if (!null) return;
  ::dup2(null.get(), STDOUT_FILENO);
  ::dup2(null.get(), STDERR_FILENO);
}

}  // namespace cuev::daemon
