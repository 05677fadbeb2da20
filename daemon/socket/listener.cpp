#include "daemon/socket/listener.hpp"

#include <sys/socket.h>

#include <thread>

#include "daemon/socket/stale_files.hpp"
#include "proto/socket_path.hpp"
#include "support/system_error.hpp"
#include "support/text.hpp"

namespace cuev::daemon {
namespace {

using namespace std::chrono_literals;
using support::quote;
using support::UniqueFd;

// Until a daemon that has just taken the lock writes to the file, that may still name an earlier boot.
bool is_locked_by_another_machine(const std::string& socket) {
  for (int look = 0; look < 20; ++look, std::this_thread::sleep_for(50ms)) {
    const auto boot = DriverFiles::boot_in(socket + SocketLock::kSuffix);
    if (!boot || *boot == DriverFiles::this_boot()) return false;
  }
  return true;
}

SocketLock lock_socket(const std::string& socket) {
  proto::socket_address(socket);
  try {
    return SocketLock(socket);
  } catch (const AlreadyRunning&) {
    if (!is_locked_by_another_machine(socket)) throw;
    throw InvalidArgument(quote(socket) +
                          " is on a shared file system, and a daemon on another machine has it; set "
                          "CUEV_SOCKET to a local path, such as one under /tmp");
  }
}

}  // namespace

Listener::Listener(std::string path, UniqueFd activated, DriverFiles& files)
    : path_(std::move(path)), files_(files), lock_(lock_socket(path_)), socket_(std::move(activated)) {
  files_.take_over(lock_.fd());
  remove_stale_files_beside(lock_);
  if (socket_) {
    ::lstat(path_.c_str(), &file_);
  } else {
    bind();
  }
}

void Listener::bind() {
  const sockaddr_un address = proto::socket_address(path_);
  lock_.clear_socket();
  UniqueFd socket = proto::make_socket();
  // The file takes its mode from the socket.
  if (::fchmod(socket.get(), 0600) != 0 ||
      ::bind(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
      ::listen(socket.get(), SOMAXCONN) != 0 || ::lstat(path_.c_str(), &file_) != 0) {
    support::throw_errno("listen on {}", quote(path_));
  }
  socket_ = std::move(socket);
  removes_file_ = true;
}

bool Listener::has_the_path() const { return leads_to(path_.c_str(), file_); }

void Listener::restore() {
  if (lock_.renew()) files_.take_over(lock_.fd());
  if (!has_the_path()) bind();
}

Listener::~Listener() {
  files_.remove_own();  // while the list of them is still there for a successor
  if (removes_file_ && has_the_path()) ::unlink(path_.c_str());
  remove_stale_files_beside(lock_);
}

}  // namespace cuev::daemon
