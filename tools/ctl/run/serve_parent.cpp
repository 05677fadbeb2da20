// The other half of Python's `private_daemon`, where the job is the parent process.
//
// This prints the job's settings as a line of JSON. When the block ends, the parent writes "e", or "k" to
// keep MPS. If MPS must stay, this answers with a second line and stays until the parent has gone.
#include <poll.h>
#include <sys/prctl.h>

#include <csignal>
#include <iostream>

#include "proto/socket_path.hpp"
#include "tools/ctl/commands.hpp"
#include "tools/ctl/output.hpp"
#include "tools/ctl/run/job_services.hpp"

namespace cuev::ctl {
namespace {

// The pipe's end would not show the parent's, since its forks may hold the pipe open.
constexpr int kParentCheckMs = 200;

bool has_input(int timeout_ms) {
  pollfd input{STDIN_FILENO, POLLIN, 0};
  return ::poll(&input, 1, timeout_ms) > 0;
}

}  // namespace

void serve_parent(const Options& options, pid_t parent, bool wants_mps) {
  // What is sent to every process of a job is for the parent to act on.
  sigset_t all{};
  ::sigfillset(&all);
  ::sigprocmask(SIG_BLOCK, &all, nullptr);
  std::signal(SIGCHLD, SIG_DFL);
  ::prctl(PR_SET_NAME, "cuev-supervisor");
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);
  const auto has_parent = [&] { return ::getppid() == parent; };

  const JobFolder folder(proto::socket_path(options.socket));
  JobServices services(folder, [&] {
    if (!has_parent() || has_input(0)) throw Error("the program no longer waits for its daemon");
  });
  services.start(wants_mps, support::Deadline(options.timeout(kJobStartTimeout).duration()));
  print({{"settings", services.settings()}});
  std::cout.flush();

  while (has_parent() && !has_input(kParentCheckMs)) {
  }
  char request = 0;
  const bool is_asked = has_input(0) && ::read(STDIN_FILENO, &request, 1) == 1;
  services.stop_daemon();
  if (!is_asked || !services.has_own_mps()) return;
  if (request != 'k' && MpsControl::of_environment().clients().empty()) return;
  print({{"keeps_mps", true}});
  std::cout.flush();
  while (has_parent()) ::poll(nullptr, 0, kParentCheckMs);
}

}  // namespace cuev::ctl
