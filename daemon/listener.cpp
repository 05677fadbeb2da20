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

}  // namespace

SocketClaim::SocketClaim(const std::string& socket) : path_(socket + ".lock") {
  proto::socket_address(socket);
  // A daemon that is leaving removes the file and the folder under us, but only once.
  for (int attempt = 0; attempt < 10; ++attempt) {
    if (try_lock(socket)) return;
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
  // A lock on a file that has since been removed keeps nobody out.
  struct stat locked {};
  return ::fstat(file_.get(), &locked) == 0 && locked.st_nlink > 0;
}

SocketClaim::~SocketClaim() {
  ::unlink(path_.c_str());
  std::error_code not_empty;
  if (made_folder_) std::filesystem::remove(path_.parent_path(), not_empty);
}

Listener::Listener(const std::string& path, UniqueFd activated)
    : claim_(path), socket_(std::move(activated)) {
  if (socket_) return;
  const sockaddr_un address = proto::socket_address(path);
  remove_stale_socket(path, address);
  socket_ = make_socket();
  // The file takes its mode from the socket.
  if (::fchmod(socket_.get(), 0600) != 0 ||
      ::bind(socket_.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
      ::listen(socket_.get(), SOMAXCONN) != 0) {
    throw_errno("listen on ", quote(path));
  }
  bound_path_ = path;
}

Listener::~Listener() {
  if (!bound_path_.empty()) ::unlink(bound_path_.c_str());
}

}  // namespace cuev::daemon
