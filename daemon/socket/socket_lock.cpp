#include "daemon/socket/socket_lock.hpp"

#include <fcntl.h>
#include <sys/socket.h>

#include "proto/socket_path.hpp"
#include "support/format.hpp"
#include "support/system_error.hpp"
#include "support/text.hpp"

namespace cuev::daemon {

using support::quote;
using support::throw_errno;

AlreadyRunning::AlreadyRunning(const std::string& socket)
    : Error(support::format("another daemon is already running on {}; stop it, or choose another --socket",
                            quote(socket))) {}

bool leads_to(const char* path, const struct stat& file) {
  struct stat found {};
  return ::lstat(path, &found) == 0 && found.st_dev == file.st_dev && found.st_ino == file.st_ino;
}

SocketLock::SocketLock(std::string socket) : socket_(std::move(socket)), path_(socket_ + kSuffix) { renew(); }

bool SocketLock::renew() {
  if (is_intact()) return false;
  // A daemon that is leaving removes the file under us, but only once.
  for (int attempt = 0; attempt < 10; ++attempt) {
    if (try_lock()) return true;
  }
  throw_errno("lock {}", quote(path_.native()));
}

bool SocketLock::try_lock() {
  const auto folder = path_.parent_path();
  if (::mkdir(folder.c_str(), 0700) != 0 && errno != EEXIST)
    throw_errno("create the folder {}", quote(folder.native()));
  proto::check_default_folder(socket_);

  locked_ = false;
  lock_ = {};
  file_.reset();
  file_.reset(::open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600));
  if (!file_) return false;
  try {
    lock_ = boost::interprocess::file_lock(path_.c_str());
    if (!lock_.try_lock()) throw AlreadyRunning(socket_);
  } catch (const boost::interprocess::interprocess_exception&) {
    return false;
  }
  locked_ = true;
  return is_intact();
}

// A lock on a file that has since been removed keeps nobody out.
bool SocketLock::is_intact() const {
  struct stat file {};
  return locked_ && ::fstat(file_.get(), &file) == 0 && leads_to(path_.c_str(), file);
}

void SocketLock::clear_socket() const {
  struct stat status {};
  if (::lstat(socket_.c_str(), &status) != 0) return;
  if (!S_ISSOCK(status.st_mode)) {
    throw InvalidArgument(
        support::format("{} exists and is not a socket; choose another --socket", quote(socket_)));
  }
  // systemd or a standby may be listening for a daemon that has yet to start.
  const sockaddr_un address = proto::socket_address(socket_);
  const support::UniqueFd probe = proto::make_socket();
  if (::connect(probe.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0 ||
      errno == EAGAIN) {
    throw AlreadyRunning(socket_);
  }
  if (errno != ECONNREFUSED || ::unlink(socket_.c_str()) != 0)
    throw_errno("replace the socket {}", quote(socket_));
}

SocketLock::~SocketLock() {
  if (is_intact()) ::unlink(path_.c_str());
}

}  // namespace cuev::daemon
