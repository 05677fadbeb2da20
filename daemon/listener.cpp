#include "daemon/listener.hpp"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "proto/rendezvous.hpp"
#include "support/system_error.hpp"

namespace cuev::daemon {
namespace {

using support::concat;
using support::quote;
using support::throw_errno;
using support::UniqueFd;

[[noreturn]] void throw_already_running(const std::string& socket) {
  throw AlreadyRunning(concat("another daemon is already running on ", quote(socket),
                              "; stop it, or choose another --socket"));
}

UniqueFd make_socket() {
  UniqueFd socket(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!socket) throw_errno("create a socket");
  return socket;
}

void remove_stale_socket(const std::string& path, const sockaddr_un& address) {
  struct stat status {};
  if (::lstat(path.c_str(), &status) != 0) return;
  if (!S_ISSOCK(status.st_mode)) {
    throw InvalidArgument(concat(quote(path), " exists and is not a socket; choose another --socket"));
  }
  // systemd may be listening for a daemon that it has not started yet.
  const UniqueFd probe = make_socket();
  if (::connect(probe.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0 ||
      errno == EAGAIN) {
    throw_already_running(path);
  }
  if (errno != ECONNREFUSED || ::unlink(path.c_str()) != 0) throw_errno("replace the socket ", quote(path));
}

bool is_at(const char* path, const struct stat& file) {
  struct stat found {};
  return ::lstat(path, &found) == 0 && found.st_dev == file.st_dev && found.st_ino == file.st_ino;
}

}  // namespace

SocketClaim::SocketClaim(const std::string& socket) : path_(socket + ".lock") {
  proto::socket_address(socket);
  renew(socket);
}

bool SocketClaim::renew(const std::string& socket) {
  if (is_intact()) return false;
  // A daemon that is leaving removes the file and the folder under us, but only once.
  for (int attempt = 0; attempt < 10; ++attempt) {
    if (try_lock(socket)) return true;
  }
  throw_errno("lock ", quote(path_.native()));
}

bool SocketClaim::try_lock(const std::string& socket) {
  const auto folder = path_.parent_path();
  if (::mkdir(folder.c_str(), 0700) == 0) {
    made_folder_ = true;
  } else if (errno != EEXIST) {
    throw_errno("create the folder ", quote(folder.native()));
  }
  proto::check_default_folder(socket);

  locked_ = false;
  lock_ = {};
  file_.reset();
  file_.reset(::open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600));
  if (!file_) return false;
  try {
    lock_ = boost::interprocess::file_lock(path_.c_str());
    if (!lock_.try_lock()) throw_already_running(socket);
  } catch (const boost::interprocess::interprocess_exception&) {
    return false;
  }
  locked_ = true;
  return is_intact();
}

// A lock on a file that has since been removed keeps nobody out.
bool SocketClaim::is_intact() const {
  struct stat file {};
  return locked_ && ::fstat(file_.get(), &file) == 0 && is_at(path_.c_str(), file);
}

SocketClaim::~SocketClaim() {
  if (is_intact()) ::unlink(path_.c_str());
  std::error_code not_empty;
  if (made_folder_) std::filesystem::remove(path_.parent_path(), not_empty);
}

Listener::Listener(std::string path, UniqueFd activated, DriverFiles& files)
    : path_(std::move(path)), files_(files), claim_(path_), socket_(std::move(activated)) {
  files_.take_over(claim_.fd());
  if (socket_) {
    ::lstat(path_.c_str(), &file_);
  } else {
    bind();
  }
}

void Listener::bind() {
  const sockaddr_un address = proto::socket_address(path_);
  remove_stale_socket(path_, address);
  UniqueFd socket = make_socket();
  // The file takes its mode from the socket.
  if (::fchmod(socket.get(), 0600) != 0 ||
      ::bind(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
      ::listen(socket.get(), SOMAXCONN) != 0 || ::lstat(path_.c_str(), &file_) != 0) {
    throw_errno("listen on ", quote(path_));
  }
  socket_ = std::move(socket);
  made_file_ = true;
}

bool Listener::has_the_path() const { return is_at(path_.c_str(), file_); }

void Listener::restore() {
  if (claim_.renew(path_)) files_.take_over(claim_.fd());
  if (!has_the_path()) bind();
}

Listener::~Listener() {
  files_.remove_own();  // while the list of them is still there for a successor
  if (made_file_ && has_the_path()) ::unlink(path_.c_str());
}

}  // namespace cuev::daemon
