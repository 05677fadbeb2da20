#include "proto/socket_path.hpp"

#include <pwd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cuev/errors.hpp>
#include <filesystem>

#include "proto/wire.hpp"
#include "support/format.hpp"
#include "support/standard_fds.hpp"
#include "support/system_error.hpp"
#include "support/text.hpp"

namespace cuev::proto {
namespace {

using support::quote;
using support::UniqueFd;

constexpr std::size_t kLongestJobId = 48;

// Empty outside a job. The elements of an array are jobs of their own.
std::string job_id() {
  using support::environment;
  std::string id = environment("SLURM_JOB_ID");
  if (id.empty() && !environment("PBS_JOBID").empty()) id = "pbs" + environment("PBS_JOBID");
  if (id.empty() && !environment("LSB_JOBID").empty())
    id = support::format("lsf{}.{}", environment("LSB_JOBID"), environment("LSB_JOBINDEX"));
  // Other programs set JOB_ID too.
  if (id.empty() && !environment("JOB_ID").empty() && !environment("SGE_TASK_ID").empty())
    id = support::format("sge{}.{}", environment("JOB_ID"), environment("SGE_TASK_ID"));
  std::ranges::replace(id, '/', '_');
  return id.substr(0, kLongestJobId);
}

std::string describe_user(uid_t uid) {
  passwd entry{};
  passwd* found = nullptr;
  std::array<char, 4096> storage{};
  ::getpwuid_r(uid, &entry, storage.data(), storage.size(), &found);
  return found != nullptr ? support::format("{} (uid {})", support::printable(entry.pw_name), uid)
                          : support::format("uid {}", uid);
}

void require_same_user(const std::string& path, uid_t daemon_user) {
  if (daemon_user != ::geteuid()) throw InvalidArgument(other_user_message(path, daemon_user, ::geteuid()));
}

// The socket's owner, or its folder's if that is closed to us too.
uid_t owner_of(const std::filesystem::path& path) {
  struct stat status {};
  if (::stat(path.c_str(), &status) == 0 || ::stat(path.parent_path().c_str(), &status) == 0)
    return status.st_uid;
  return ::geteuid();
}

}  // namespace

std::string default_folder() { return support::format("/tmp/cuev-{}", ::geteuid()); }

bool in_a_job() { return !job_id().empty(); }

std::string socket_path(const std::string& requested) {
  std::string path = requested.empty() ? support::environment("CUEV_SOCKET") : requested;
  if (path.empty())
    path = support::format("{}/cuevd{}{}.sock", default_folder(), in_a_job() ? "-" : "", job_id());
  return std::filesystem::absolute(path);
}

sockaddr_un socket_address(const std::string& path) {
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  if (path.size() >= sizeof address.sun_path || path.find('\0') != std::string::npos) {
    throw InvalidArgument(support::format("{} cannot be a socket; choose a path of at most {} bytes",
                                          quote(path), sizeof address.sun_path - 1));
  }
  path.copy(address.sun_path, path.size());
  return address;
}

void check_default_folder(const std::string& path) {
  const std::string folder = default_folder();
  struct stat status {};
  if (std::filesystem::path(path).parent_path() != folder || ::lstat(folder.c_str(), &status) != 0) return;
  if (S_ISDIR(status.st_mode) && status.st_uid == ::geteuid() && (status.st_mode & 0777) == 0700) return;
  throw InvalidArgument(support::format(
      "{} must be a folder of {} with mode 0700, but belongs to {} with mode 0{:o}; fix or "
      "remove it, or set CUEV_SOCKET",
      folder, describe_user(::geteuid()), describe_user(status.st_uid), status.st_mode & 0777));
}

std::string other_user_message(const std::string& path, uid_t daemon_user, uid_t client_user) {
  return support::format(
      "the daemon at {} belongs to {}, and refuses a client run by {}; each user needs their own daemon, so "
      "choose another socket",
      quote(path), describe_user(daemon_user), describe_user(client_user));
}

UniqueFd make_socket() {
  const support::StandardFdsFilled filled;
  UniqueFd socket(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!socket) support::throw_errno("create a socket");
  return socket;
}

UniqueFd try_connect(const std::string& path) {
  const sockaddr_un address = socket_address(path);
  check_default_folder(path);
  UniqueFd socket = make_socket();
  if (::connect(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0) {
    require_same_user(path, peer_of(socket.get()).uid);
    return socket;
  }
  const int error = errno;
  if (error == ENOENT || error == ECONNREFUSED || error == EAGAIN) return {};
  if (error == EACCES) require_same_user(path, owner_of(path));
  throw InvalidArgument(support::format("cannot connect to {}: {}; check the socket's path", quote(path),
                                        std::generic_category().message(error)));
}

}  // namespace cuev::proto
