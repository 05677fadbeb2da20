// What CUDA finds in a new process with this one's environment.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "support/deadline.hpp"

namespace cuev::ctl {

struct MpsProbe {
  std::vector<std::string> gpus;  // their UUIDs
  bool uses_mps = false;
};

// Creates no context. Throws an `Error` if CUDA fails, or whatever `check` throws while it waits.
MpsProbe probe_mps(
    support::Deadline deadline, const std::function<void()>& check = [] {});

}  // namespace cuev::ctl
