#include "client/process/daemon_process.hpp"

#include <dlfcn.h>
#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <filesystem>
#include <sstream>

#include "client/wait/interrupts.hpp"
#include "support/format.hpp"
#include "support/standard_fds.hpp"
#include "support/system_error.hpp"
#include "support/text.hpp"

namespace cuev::detail {
namespace {

namespace fs = std::filesystem;

fs::path find_library_folder() noexcept {
  Dl_info library{};
  if (::dladdr(reinterpret_cast<void*>(&find_library_folder), &library) == 0) return {};
  std::error_code unknown;
  return fs::canonical(library.dli_fname, unknown).parent_path();
}

// Found as the library loads, since its path may be relative to a working directory that later changes.
const fs::path& library_folder = *new fs::path(find_library_folder());

std::string daemon_program() {
  const fs::path installed = library_folder / CUEV_BINDIR_FROM_LIBDIR / "cuevd";
  return ::access(installed.c_str(), X_OK) == 0 ? installed.lexically_normal().native() : "cuevd";
}

std::string_view name_in(std::string_view setting) { return setting.substr(0, setting.find('=')); }

std::vector<char*> environment_with(std::vector<std::string>& changes) {
  std::vector<char*> kept;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    if (std::ranges::count(changes, name_in(*entry), name_in) == 0) kept.push_back(*entry);
  }
  for (std::string& change : changes) {
    if (name_in(change) != change) kept.push_back(change.data());
  }
  kept.push_back(nullptr);
  return kept;
}

// posix_spawn neither copies a large process nor runs its fork handlers.
int spawn(pid_t& pid, const std::vector<char*>& arguments, const std::vector<char*>& environment,
          int output) {
  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
  ::posix_spawn_file_actions_adddup2(&actions, output, STDERR_FILENO);
  ::posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);

  posix_spawnattr_t attributes;
  ::posix_spawnattr_init(&attributes);
  sigset_t signals;
  ::sigemptyset(&signals);
  ::posix_spawnattr_setsigmask(&attributes, &signals);
  ::sigfillset(&signals);
  ::posix_spawnattr_setsigdefault(&attributes, &signals);
  ::posix_spawnattr_setpgroup(&attributes, 0);  // a Ctrl-C is for the caller to act on
  ::posix_spawnattr_setflags(&attributes,
                             POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETPGROUP);

  const int result =
      ::posix_spawnp(&pid, arguments[0], &actions, &attributes, arguments.data(), environment.data());
  ::posix_spawnattr_destroy(&attributes);
  ::posix_spawn_file_actions_destroy(&actions);
  return result;
}

}  // namespace

DaemonProcess::DaemonProcess(std::vector<std::string> arguments, std::vector<std::string> changes) {
  // What systemd set is for this program.
  changes.insert(changes.end(), {"NOTIFY_SOCKET", "LISTEN_PID", "LISTEN_FDS", "LISTEN_FDNAMES"});
  arguments.insert(arguments.begin(), daemon_program());
  std::vector<char*> pointers(arguments.size() + 1);
  std::transform(arguments.begin(), arguments.end(), pointers.begin(),
                 [](auto& text) { return text.data(); });

  const support::StandardFdsFilled filled;
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) support::throw_errno("create a pipe");
  pipe_.reset(ends[0]);
  const support::UniqueFd write_end(ends[1]);
  if (const int error = spawn(pid_, pointers, environment_with(changes), write_end.get()); error != 0) {
    errno = error;
    if (error == EMFILE || error == ENFILE || error == ENOMEM) support::throw_errno("run cuevd");
    throw DaemonLost(
        support::format("cannot run {}: {}; install cuevd with the library, or put it on the PATH",
                        support::quote(arguments[0]), std::generic_category().message(error)));
  }
}

DaemonProcess::~DaemonProcess() { finish(); }

// A program that ignores SIGCHLD gets no status.
int DaemonProcess::finish() {
  int status = 0;
  while (pid_ != 0 && ::waitpid(pid_, &status, 0) < 0 && errno == EINTR) {
  }
  pid_ = 0;
  return WIFSIGNALED(status) ? WTERMSIG(status) : 0;
}

bool DaemonProcess::read_output(std::chrono::milliseconds most) {
  pollfd wanted{pipe_.get(), POLLIN, 0};
  if (::poll(&wanted, 1, static_cast<int>(most.count())) <= 0) return false;
  std::array<char, 1024> chunk{};
  const ssize_t bytes = ::read(pipe_.get(), chunk.data(), chunk.size());
  if (bytes > 0) output_.append(chunk.data(), static_cast<std::size_t>(bytes));
  return bytes == 0;
}

// The pipe's end alone would not do: a child forked by another thread may be holding it open.
bool DaemonProcess::await_readiness(support::Deadline deadline) {
  while (!read_output(std::chrono::milliseconds(20)) && std::ranges::count(lines(), "ready") == 0 &&
         !failure()) {
    if (deadline.passed()) return false;
    Interrupts::check();
  }
  return true;
}

std::optional<std::string> DaemonProcess::failure() const {
  for (const std::string& line : lines()) {
    if (line.starts_with("cuevd:") && output_.ends_with('\n')) return line;
  }
  return std::nullopt;
}

std::vector<std::string> DaemonProcess::lines() const {
  std::vector<std::string> result;
  std::istringstream text(output_);
  for (std::string line; std::getline(text, line);) result.push_back(line);
  return result;
}

void DaemonProcess::kill() const {
  if (pid_ != 0) ::kill(pid_, SIGKILL);
}

}  // namespace cuev::detail
