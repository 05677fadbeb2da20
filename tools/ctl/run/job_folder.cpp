#include "tools/ctl/run/job_folder.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <csignal>
#include <fstream>
#include <thread>

#include "proto/socket_path.hpp"
#include "proto/wire.hpp"
#include "support/child_process.hpp"
#include "support/system_error.hpp"
#include "support/text.hpp"
#include "tools/ctl/processes.hpp"

namespace cuev::ctl {
namespace {

namespace fs = std::filesystem;

constexpr std::chrono::seconds kTimeForDaemon{10};
constexpr std::string_view kFolderPattern = "cuev-run-XXXXXX";
// A user's own folder may have such a name too. It is made under the lock.
constexpr const char* kMarker = "made-by-cuevctl";

// Invalid if the folder is another user's, is locked, or has been removed.
support::UniqueFd try_lock(const fs::path& folder) {
  support::UniqueFd lock(::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
  struct stat status {};
  if (!lock || ::flock(lock.get(), LOCK_EX | LOCK_NB) != 0 || ::lstat(folder.c_str(), &status) != 0 ||
      status.st_uid != ::geteuid())
    return {};
  return lock;
}

// One that a client has started in place of the job's own would put the folder back.
void stop_any_daemon(const std::string& socket) {
  const support::UniqueFd connection = proto::try_connect(socket);
  const pid_t pid = connection ? proto::peer_of(connection.get()).pid : 0;
  if (pid <= 0) return;
  ::kill(pid, SIGINT);
  for (const support::Deadline deadline(kTimeForDaemon); find_process(pid) && !deadline.passed();)
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
}

// A killed daemon's lock file lists what it has left in /dev/shm, and the next daemon there removes that.
void clear_after_killed_daemon(const std::string& socket) {
  if (!fs::exists(socket + ".lock")) return;
  support::ChildProcess([&]() -> int {
    ::close(STDERR_FILENO);
    ::unsetenv("NOTIFY_SOCKET");
    support::exec({support::beside_this_program("cuevd"), "--socket", socket, "--idle-exit", "0.001"});
  }).wait(support::Deadline(kTimeForDaemon));
}

void remove_job_folder(const fs::path& folder) noexcept {
  try {
    stop_any_daemon(JobFolder::socket_in(folder));
    clear_after_killed_daemon(JobFolder::socket_in(folder));
    fs::remove_all(folder);
  } catch (const std::exception&) {
    // Expected: no process can be started, or a file cannot be removed. The next job tries again.
  }
}

}  // namespace

JobFolder::JobFolder(const fs::path& usual_socket) {
  const fs::path parent = usual_socket.parent_path();
  ::mkdir(parent.c_str(), 0700);
  proto::check_default_folder(usual_socket);
  std::ignore = proto::socket_address(socket_in(parent / kFolderPattern));
  std::string name = parent / kFolderPattern;
  if (::mkdtemp(name.data()) == nullptr)
    support::throw_errno("make a folder for the job in {}", support::quote(parent.native()));
  path_ = name;
  lock_ = try_lock(path_);
  if (lock_) std::ofstream(path_ / kMarker).close();
  std::error_code unreadable;
  for (const auto& entry : fs::directory_iterator(parent, unreadable)) {
    if (!has_such_a_name(entry.path()) || !fs::exists(entry.path() / kMarker, unreadable)) continue;
    if (const support::UniqueFd abandoned = try_lock(entry.path())) remove_job_folder(entry.path());
  }
}

bool JobFolder::has_such_a_name(const fs::path& path) {
  const std::string name = path.filename();
  return name.size() == kFolderPattern.size() &&
         name.starts_with(kFolderPattern.substr(0, kFolderPattern.find('X')));
}

void JobFolder::remove() const noexcept { remove_job_folder(path_); }

}  // namespace cuev::ctl
