#pragma once

#include <sys/stat.h>

#include <boost/interprocess/sync/file_lock.hpp>
#include <cuev/errors.hpp>
#include <filesystem>

#include "daemon/driver_files.hpp"
#include "support/unique_fd.hpp"

namespace cuev::daemon {

class AlreadyRunning : public Error {
 public:
  using Error::Error;
};

// The right to be the one daemon on a socket: a lock on the file beside it.
// Removes the file when it goes, and the folder too if it made that.
class SocketClaim {
 public:
  // Throws `AlreadyRunning` if another daemon has the claim.
  explicit SocketClaim(const std::string& socket);
  SocketClaim(const SocketClaim&) = delete;
  SocketClaim& operator=(const SocketClaim&) = delete;
  ~SocketClaim();

  // Takes the claim again if its file has been deleted, and returns whether it did. Throws as above.
  bool renew(const std::string& socket);

  // Closing any copy of it ends the claim.
  [[nodiscard]] int fd() const { return file_.get(); }

 private:
  [[nodiscard]] bool is_intact() const;
  bool try_lock(const std::string& socket);

  std::filesystem::path path_;
  bool made_folder_ = false;
  bool locked_ = false;
  support::UniqueFd file_;
  boost::interprocess::file_lock lock_;
};

// The listening socket, under a claim. Removes the socket's file when it goes, unless systemd made it.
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

 private:
  void bind();
  [[nodiscard]] bool has_the_path() const;

  std::string path_;
  DriverFiles& files_;
  SocketClaim claim_;
  support::UniqueFd socket_;
  struct stat file_ {};
  bool made_file_ = false;
};

}  // namespace cuev::daemon
