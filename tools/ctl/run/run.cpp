// `cuevctl run` is two processes, so that either can clear up when the other is killed. The caller's one only
// passes on signals and the result. Its child, the supervisor, starts the services and the command, and
// adopts whatever they leave behind.
#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <iostream>

#include "proto/socket_path.hpp"
#include "support/shared_memory.hpp"
#include "support/system_error.hpp"
#include "support/text.hpp"
#include "tools/ctl/commands.hpp"
#include "tools/ctl/processes.hpp"
#include "tools/ctl/run/group_listener.hpp"
#include "tools/ctl/run/job_end.hpp"
#include "tools/ctl/run/job_services.hpp"
#include "tools/ctl/run/signal_set.hpp"

namespace cuev::ctl {
namespace {

using namespace std::chrono_literals;

// As `env` and `timeout` have them.
constexpr int kCannotExecute = 126;
constexpr int kCommandNotFound = 127;

// How the caller left this process, and how the command should find itself.
struct Inherited {
  pid_t pid = ::getpid();
  pid_t group = ::getpgrp();  // 0 if it is outside this PID namespace
  sigset_t mask{};
};

// Gives up a job that has not begun.
struct Cancelled {
  int signal;
};

// Those that the caller has not set to be ignored, as `nohup` does.
std::vector<int> signals_to_pass_on() {
  std::vector<int> signals{SIGHUP,  SIGINT,  SIGQUIT,   SIGTERM, SIGUSR1, SIGUSR2, SIGALRM,
                           SIGABRT, SIGXCPU, SIGVTALRM, SIGPROF, SIGIO,   SIGPWR};
  for (int number = SIGRTMIN + 1; number <= SIGRTMAX; ++number) signals.push_back(number);
  std::erase_if(signals, [](int number) {
    struct sigaction action {};
    return ::sigaction(number, nullptr, &action) == 0 && action.sa_handler == SIG_IGN;
  });
  return signals;
}

int become_command(const std::vector<std::string>& command, const Inherited& inherited, int death_signal) {
  ::prctl(PR_SET_PDEATHSIG, death_signal);
  ::sigprocmask(SIG_SETMASK, &inherited.mask, nullptr);
  try {
    support::exec(command);
  } catch (const Error& error) {
    const bool is_missing = errno == ENOENT;
    std::cerr << "cuevctl: " << support::printable(error.what()) << '\n';
    return is_missing ? kCommandNotFound : kCannotExecute;
  }
}

class Supervisor {
 public:
  Supervisor(const JobFolder& folder, const Inherited& inherited)
      : inherited_(inherited), services_(folder, [this] { throw_if_cancelled(); }) {
    ::prctl(PR_SET_NAME, "cuev-supervisor");  // out of the way of `pkill cuevctl`
    ::prctl(PR_SET_PDEATHSIG, SIGCHLD);
    ::prctl(PR_SET_CHILD_SUBREAPER, 1);
    if (inherited.group != 0) ::setpgid(0, 0);
  }

  // Returns the command's status, as `waitpid` gives it.
  int run(const std::vector<std::string>& command, bool wants_mps, Timeout timeout) {
    try {
      services_.start(wants_mps, support::Deadline(timeout.duration()));
      throw_if_cancelled();
    } catch (const Cancelled& cancelled) {
      return W_EXITCODE(0, cancelled.signal);
    }
    // A signal that killed a client could harm the other jobs of a shared server.
    const bool shares_mps = !services_.has_own_mps() && MpsControl::of_environment().is_running();
    // The command stays in the caller's group, where it can use the terminal.
    if (inherited_.group != 0) ::setpgid(0, inherited_.group);
    const support::ChildProcess process(
        [&] { return become_command(command, inherited_, shares_mps ? 0 : SIGTERM); });
    const int status = await(process.pid());
    end_descendants(services_.pids(), MpsControl::of_environment());
    return status;
  }

 private:
  [[nodiscard]] bool is_orphan() const { return ::getppid() != inherited_.pid; }

  void throw_if_cancelled() const {
    if (is_orphan()) throw Cancelled{SIGKILL};
    const sigset_t passed_on = set_of({SIGRTMIN});
    const timespec at_once{};
    siginfo_t info{};
    if (::sigtimedwait(&passed_on, &info, &at_once) > 0) throw Cancelled{info.si_int};
  }

  [[nodiscard]] int await(pid_t command) const {
    GroupListener listener;
    // A parent in the same session would keep the kernel from ending a stopped job that has no shell.
    ::setsid();
    const sigset_t awaited = set_of({SIGCHLD, SIGRTMIN});
    while (!is_orphan()) {
      if (const auto status = follow_children(command)) return *status;
      siginfo_t info{};
      if (::sigwaitinfo(&awaited, &info) != SIGRTMIN) continue;
      const bool has_it = listener.has_had(info.si_int) && ::getpgid(command) == inherited_.group;
      if (!has_it) signal_safely({command}, info.si_int, MpsControl::of_environment());
    }
    return W_EXITCODE(0, SIGKILL);
  }

  // The command's status, if it has ended. If it is stopped, the caller's shell must see that.
  [[nodiscard]] std::optional<int> follow_children(pid_t command) const {
    int status = 0;
    while (const pid_t child = std::max(::waitpid(-1, &status, WNOHANG | WUNTRACED | WCONTINUED), 0)) {
      if (child != command) continue;
      ::kill(inherited_.pid, WIFSTOPPED(status) ? SIGTSTP : SIGCONT);
      if (WIFEXITED(status) || WIFSIGNALED(status)) return status;
    }
    return std::nullopt;
  }

  const Inherited& inherited_;
  JobServices services_;
};

// Returns the supervisor's exit code. A real-time signal is never merged with another.
int pass_on_signals(support::ChildProcess& supervisor, std::vector<int> signals) {
  signals.push_back(SIGCHLD);
  const sigset_t awaited = set_of(signals);
  for (;;) {
    if (const auto result = supervisor.wait(support::Deadline(0s))) return *result;
    const int number = ::sigwaitinfo(&awaited, nullptr);
    if (number > 0 && number != SIGCHLD) ::sigqueue(supervisor.pid(), SIGRTMIN, {.sival_int = number});
  }
}

int supervise(const Options& options, const std::vector<std::string>& command, bool wants_mps) {
  const std::vector<int> signals = signals_to_pass_on();
  std::signal(SIGCHLD, SIG_DFL);
  sigset_t blocked = set_of(signals);
  for (const int number : {SIGCHLD, SIGRTMIN, SIGPIPE, SIGTTOU}) ::sigaddset(&blocked, number);
  Inherited inherited;
  ::sigprocmask(SIG_BLOCK, &blocked, &inherited.mask);

  const std::vector<pid_t> callers = descendants();  // of a shell that has replaced itself with this process
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);
  const JobFolder folder(proto::socket_path(options.socket));
  const support::Shared<int> status;
  support::ChildProcess supervisor([&] {
    *status = W_EXITCODE(kRunFailed, 0);
    try {
      *status = Supervisor(folder, inherited).run(command, wants_mps, options.timeout(kJobStartTimeout));
    } catch (const std::exception& error) {
      std::cerr << "cuevctl: " << error.what() << '\n';
    }
    folder.remove();
    return 0;
  });
  const int result = pass_on_signals(supervisor, signals);
  if (result == 0) return *status;
  end_descendants(callers, exists(folder.mps()) ? MpsControl(folder.mps()) : MpsControl::of_environment());
  reap_children();
  throw Error(support::format("the job's supervisor ended with {}, and so the job was ended too", result));
}

}  // namespace

int run(const Options& options, const std::vector<std::string>& command, bool wants_mps) {
  const int status = supervise(options, command, wants_mps);
  if (WIFEXITED(status)) return WEXITSTATUS(status);
  // A shell stops its script only if the command has died of the signal, and not if it has merely exited.
  const int number = WTERMSIG(status);
  const sigset_t only = set_of({number});
  ::prctl(PR_SET_DUMPABLE, 0);  // the command's core is the one to keep
  std::signal(number, SIG_DFL);
  ::sigprocmask(SIG_UNBLOCK, &only, nullptr);
  std::raise(number);
  return 128 + number;  // a container's first process survives that
}

}  // namespace cuev::ctl
