#include "support/child_process.hpp"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <filesystem>
#include <iostream>
#include <thread>
#include <utility>

#include "support/format.hpp"
#include "support/system_error.hpp"

namespace cuev::support {
namespace {

pid_t fork_and_run(const std::function<int()>& body) {
  std::fflush(nullptr);  // or the child would print the parent's buffered output again
  const pid_t parent = ::getpid();
  const pid_t pid = ::fork();
  if (pid < 0) throw_errno("fork");
  if (pid > 0) return pid;

  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (::getppid() != parent) ::_exit(1);
  int result = 1;
  try {
    result = body();
  } catch (const std::exception& error) {
    std::cerr << support::format("process {}: {}\n", ::getpid(), error.what());
  }
  std::exit(result);
}

}  // namespace

ChildProcess::ChildProcess(const std::function<int()>& body) : pid_(fork_and_run(body)) {}

ChildProcess::ChildProcess(ChildProcess&& other) noexcept
    : pid_(other.pid_), result_(std::exchange(other.result_, 0)) {}

ChildProcess::~ChildProcess() { kill(); }

std::optional<int> ChildProcess::wait(Deadline deadline) {
  while (!reap(WNOHANG) && !deadline.passed()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  return result_;
}

void ChildProcess::signal(int number) const {
  if (!result_) ::kill(pid_, number);
}

void ChildProcess::kill() {
  // If a `waitpid` elsewhere has reaped it, its pid may be another process's by now.
  if (!reap(WNOHANG)) signal(SIGKILL);
  while (!reap(0)) {
  }
}

bool ChildProcess::reap(int flags) {
  if (result_) return true;
  int status = 0;
  const pid_t reaped = ::waitpid(pid_, &status, flags);
  if (reaped == pid_) result_ = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  if (reaped < 0 && errno != EINTR) result_ = 1;
  return result_.has_value();
}

void exec(std::vector<std::string> command) {
  std::vector<char*> arguments(command.size() + 1);
  std::transform(command.begin(), command.end(), arguments.begin(), [](auto& text) { return text.data(); });
  ::execvp(arguments[0], arguments.data());
  throw_errno("run {}", command[0]);
}

std::string beside_this_program(const std::string& name) {
  return std::filesystem::read_symlink("/proc/self/exe").replace_filename(name);
}

}  // namespace cuev::support
