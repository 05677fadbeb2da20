// Ends a job's processes in the order that NVIDIA gives for MPS: first a client's GPU work, and then the
// client.
#pragma once

#include <vector>

#include "tools/ctl/mps/mps_control.hpp"

namespace cuev::ctl {

// A process that handles the signal keeps its GPU, as it may want to save its work.
void signal_safely(const std::vector<pid_t>& pids, int signal, const MpsControl& mps);

// They get a moment to end by themselves, then SIGTERM, and at last SIGKILL.
void end_descendants(const std::vector<pid_t>& spared, const MpsControl& mps);

// Those that have ended. A container's first process may never do it.
void reap_children();

}  // namespace cuev::ctl
