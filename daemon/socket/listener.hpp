#pragma once

#include "daemon/socket/driver_files.hpp"
#include "daemon/socket/socket_lock.hpp"

namespace cuev::daemon {

// The listening socket, under its lock. Removes the socket's file when it goes, unless systemd made it.
class Listener {
 public:
  // Uses `activated` if it is valid, else binds `path`, replacing a socket that a killed daemon left.
  Listener(std::string path, support::UniqueFd activated, DriverFiles& files);
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  ~Listener();

  [[nodiscard]] const std::string& path() const { return path_; }

  // Puts back whatever has been deleted: the folder, the lock or the socket. Throws `AlreadyRunning` if
  // another daemon was quicker.
  void restore();

  // The socket that was last made or passed, once.
  support::UniqueFd take_socket() { return std::move(socket_); }

  // For a socket that passes from one daemon to the next.
  void take_over() { removes_file_ = true; }
  void hand_over() {
    removes_file_ = false;
    lock_.keep_file();
  }

 private:
  void bind();
  [[nodiscard]] bool has_the_path() const;

  std::string path_;
  DriverFiles& files_;
  SocketLock lock_;
  support::UniqueFd socket_;
  struct stat file_ {};
  bool removes_file_ = false;
};

}  // namespace cuev::daemon
