#pragma once

#include <sys/types.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "support/deadline.hpp"

namespace cuev::support {

// A forked process that never outlives this object, or the thread that forked it.
class ChildProcess {
 public:
  // The child runs `body` and exits normally with its result. If `body` throws, it prints why and exits
  // with 1.
  explicit ChildProcess(const std::function<int()>& body);
  ChildProcess(ChildProcess&& other) noexcept;
  ChildProcess& operator=(ChildProcess&&) = delete;
  ~ChildProcess();

  [[nodiscard]] pid_t pid() const { return pid_; }

  // The exit code, or 128 plus the signal that ended it. None if it still runs at the deadline.
  std::optional<int> wait(Deadline deadline);

  void signal(int number) const;

  // Sends SIGKILL, and returns when the kernel has ended the process.
  void kill();

 private:
  bool reap(int flags);

  pid_t pid_;
  std::optional<int> result_;
};

// Replaces this process with `command`, found on the PATH.
[[noreturn]] void exec(std::vector<std::string> command);

std::string beside_this_program(const std::string& name);

}  // namespace cuev::support
