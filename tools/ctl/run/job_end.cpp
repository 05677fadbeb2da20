#include "tools/ctl/run/job_end.hpp"

#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <iostream>
#include <thread>

#include "support/deadline.hpp"
#include "support/format.hpp"
#include "tools/ctl/processes.hpp"

namespace cuev::ctl {
namespace {

using namespace std::chrono_literals;

// Enough for a helper that ends with its parent, such as a `tee` that has lines left to write.
constexpr auto kTimeToEndAlone = 1s;
constexpr auto kTimeAfterSigterm = 5s;
constexpr auto kTimeAfterSigkill = 30s;

// Returns those that are still there.
std::vector<pid_t> await_descendants(const std::vector<pid_t>& spared, support::Deadline deadline) {
  for (;; std::this_thread::sleep_for(20ms)) {
    auto left = descendants(spared);
    // One look can miss a process whose parent ends during it.
    if (left.empty()) left = descendants(spared);
    if (left.empty() || deadline.passed()) return left;
  }
}

}  // namespace

void signal_safely(const std::vector<pid_t>& pids, int signal, const MpsControl& mps) {
  auto dying = pids;
  std::erase_if(dying, [&](pid_t pid) { return !has_default_action(pid, signal); });
  mps.terminate_clients(dying);
  for (const pid_t pid : pids) ::kill(pid, signal);
}

void end_descendants(const std::vector<pid_t>& spared, const MpsControl& mps) {
  auto left = await_descendants(spared, support::Deadline(kTimeToEndAlone));
  if (left.empty()) return;
  signal_safely(left, SIGTERM, mps);
  for (const pid_t pid : left) ::kill(pid, SIGCONT);
  left = await_descendants(spared, support::Deadline(kTimeAfterSigterm));
  for (const support::Deadline deadline(kTimeAfterSigkill); !left.empty() && !deadline.passed();) {
    signal_safely(left, SIGKILL, mps);
    left = await_descendants(spared, support::Deadline(100ms));
  }
  for (const pid_t pid : left)
    std::cerr << support::format("cuevctl: cannot end the job's process {}\n", pid);
}

void reap_children() {
  while (::waitpid(-1, nullptr, WNOHANG) > 0) {
  }
}

}  // namespace cuev::ctl
