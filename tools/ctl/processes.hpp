// What /proc says of other processes.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

namespace cuev::ctl {

struct ProcessInfo {
  pid_t pid = 0;
  pid_t parent = 0;
  std::string name;  // its first 15 bytes
  bool is_stopped = false;
};

// None once all of its threads have ended.
std::optional<ProcessInfo> find_process(pid_t pid);

// This process's children, theirs and so on, except those in `spared` and their own descendants.
std::vector<pid_t> descendants(const std::vector<pid_t>& spared = {});

// Whether the process neither handles, ignores nor blocks that signal.
bool has_default_action(pid_t pid, int signal);

// The variable's value when the process started; empty if it was unset.
std::string environment_of(pid_t pid, const std::string& name);

}  // namespace cuev::ctl
