#pragma once

#include <optional>

#include "support/child_process.hpp"
#include "support/unique_fd.hpp"

namespace cuev::ctl {

// A process that stays in the process group in which it was made, and only collects signals. The kernel does
// not tell a receiver whether a signal was for its whole group, but this one has it too if it was.
class GroupListener {
 public:
  GroupListener();

  // Whether it has had that signal since it was last asked. The signal must have been blocked from the start.
  bool has_had(int signal);

 private:
  support::UniqueFd socket_;
  std::optional<support::ChildProcess> process_;
};

}  // namespace cuev::ctl
