#include "tools/ctl/run/job_services.hpp"

#include <fcntl.h>
#include <fmt/ranges.h>
#include <sys/prctl.h>

#include <csignal>
#include <deque>
#include <fstream>
#include <iostream>
#include <sstream>

#include "proto/socket_path.hpp"
#include "support/format.hpp"
#include "support/system_error.hpp"
#include "support/text.hpp"
#include "tools/ctl/mps/mps_probe.hpp"
#include "tools/ctl/run/job_end.hpp"
#include "tools/ctl/run/signal_set.hpp"

namespace cuev::ctl {
namespace {

using namespace std::chrono_literals;

constexpr auto kTimeToStop = 20s;
constexpr std::size_t kLogLines = 6;

support::ChildProcess start_service(const std::vector<std::string>& command, const std::string& log,
                                    int death_signal) {
  return support::ChildProcess([&]() -> int {
    ::setsid();
    ::prctl(PR_SET_PDEATHSIG, death_signal);
    // A scheduler sends these to every process of a job, which then needs its services to save its work.
    const sigset_t warnings = set_of({SIGHUP, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU});
    ::sigprocmask(SIG_SETMASK, &warnings, nullptr);
    ::unsetenv("NOTIFY_SOCKET");

    const support::UniqueFd null(::open("/dev/null", O_RDONLY | O_CLOEXEC));
    const support::UniqueFd file(::open(log.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600));
    if (null.get() < 0 || file.get() < 0) support::throw_errno("open {}", support::quote(log));
    ::dup2(null.get(), STDIN_FILENO);
    ::dup2(file.get(), STDOUT_FILENO);
    ::dup2(file.get(), STDERR_FILENO);
    support::exec(command);
  });
}

bool is_on_the_path(const char* program) {
  std::istringstream path(support::environment("PATH"));
  for (std::string folder; std::getline(path, folder, ':');) {
    if (::access((std::filesystem::path(folder) / program).c_str(), X_OK) == 0) return true;
  }
  return false;
}

std::string end_of_log(const std::string& log) {
  std::deque<std::string> lines;
  std::ifstream file(log);
  for (std::string line; std::getline(file, line);) {
    lines.push_back(support::printable(line));
    if (lines.size() > kLogLines) lines.pop_front();
  }
  return lines.empty() ? "" : support::format("\nIts log ends:\n{}", fmt::join(lines, "\n"));
}

}  // namespace

JobServices::~JobServices() {
  try {
    stop_daemon();
    stop_mps();
    end_descendants({}, MpsControl::of_environment());
    reap_children();
  } catch (const std::exception& error) {
    std::cerr << "cuevctl: " << error.what() << '\n';
  }
}

void JobServices::start(bool wants_mps, support::Deadline deadline) {
  if (wants_mps) start_or_join_mps(deadline);
  start_daemon(deadline);
}

std::vector<pid_t> JobServices::pids() {
  std::vector<pid_t> running;
  for (auto* service : {&daemon_, &mps_}) {
    if (*service && !(*service)->wait(support::Deadline(0s))) running.push_back((*service)->pid());
  }
  return running;
}

void JobServices::set(const std::string& name, const std::string& value) {
  ::setenv(name.c_str(), value.c_str(), 1);
  settings_[name] = value;
}

void JobServices::start_daemon(support::Deadline deadline) {
  set("CUEV_SOCKET", folder_.socket());
  daemon_.emplace(
      start_service({support::beside_this_program("cuevd"), "--log-level", "warn"}, folder_.log(), SIGINT));
  const auto listens = [&] { return static_cast<bool>(proto::try_connect(folder_.socket())); };
  try {
    await_answer("cuevd", *daemon_, listens, deadline);
  } catch (const Error& error) {
    throw Error(error.what() + end_of_log(folder_.log()));
  }
}

void JobServices::start_or_join_mps(support::Deadline deadline) {
  const MpsProbe before = probe_mps(deadline, check_);
  if (before.gpus.empty())
    throw Error("MPS needs a GPU, and there is none; check nvidia-smi and CUDA_VISIBLE_DEVICES");
  if (before.uses_mps) return;
  if (!is_on_the_path(kMpsProgram)) {
    throw Error(support::format(
        "MPS is missing: {} is not on the PATH; install it with the NVIDIA driver's compute utilities",
        kMpsProgram));
  }
  // A client counts only the server's GPUs, so a number would mean another one to it, or none.
  const std::string visible = support::environment("CUDA_VISIBLE_DEVICES");
  if (!visible.empty() && std::isdigit(static_cast<unsigned char>(visible[0])) != 0)
    set("CUDA_VISIBLE_DEVICES", support::format("{}", fmt::join(before.gpus, ",")));

  try {
    start_mps(deadline);
    // Where the server is of no use, CUDA may carry on without it.
    const MpsProbe after = probe_mps(deadline, check_);
    if (!after.uses_mps) throw Error("CUDA does not use its server");
    if (after.gpus.size() != before.gpus.size()) throw Error("its server does not have all of the GPUs");
  } catch (const Error& error) {
    throw Error(
        support::format("cannot use MPS here: {}{}", error.what(), end_of_log(folder_.mps() / "output")));
  }
}

void JobServices::start_mps(support::Deadline deadline) {
  std::ignore = proto::socket_address(folder_.mps() / "control_privileged");  // its longest
  std::filesystem::create_directory(folder_.mps());
  set(kMpsFolderVariable, folder_.mps());
  set("CUDA_MPS_LOG_DIRECTORY", folder_.mps());
  mps_.emplace(start_service({kMpsProgram, "-f"}, folder_.mps() / "output", SIGKILL));
  await_answer(
      kMpsProgram, *mps_, [] { return MpsControl::of_environment().answers(); }, deadline);
}

void JobServices::await_answer(const char* name, support::ChildProcess& service,
                               const std::function<bool()>& answers, support::Deadline deadline) const {
  while (!answers()) {
    check_();
    if (const auto result = service.wait(support::Deadline(5ms)))
      throw Error(support::format("{} ended with {} as it started", name, *result));
    if (deadline.passed())
      throw TimeoutError(support::format("{} did not start in time; raise --timeout", name));
  }
}

void JobServices::stop_daemon() {
  if (daemon_ && !daemon_->wait(support::Deadline(0s))) {
    daemon_->signal(SIGINT);
    daemon_->signal(SIGCONT);
    if (!daemon_->wait(support::Deadline(kTimeToStop)))
      signal_safely({daemon_->pid()}, SIGKILL, MpsControl::of_environment());
  }
  daemon_.reset();
}

void JobServices::stop_mps() {
  if (!mps_) return;
  const MpsControl control = MpsControl::of_environment();
  std::vector<pid_t> clients;
  for (const auto& [client, server] : control.clients()) clients.push_back(client);
  if (!clients.empty())
    std::cerr << support::format("cuevctl: the job's MPS server ends, and with it the GPU work of pid {}\n",
                                 fmt::join(clients, ", "));
  control.terminate_clients(clients);
  control.quit();
  mps_->wait(support::Deadline(1s));
  mps_.reset();
}

}  // namespace cuev::ctl
