#pragma once

#include <boost/interprocess/sync/file_lock.hpp>
#include <cuev/errors.hpp>
#include <filesystem>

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

 private:
  bool try_lock(const std::string& socket);

  std::filesystem::path path_;
  bool made_folder_ = false;
  support::UniqueFd file_;
  boost::interprocess::file_lock lock_;
};

// The listening socket, under a claim. Removes the socket's file when it goes, unless systemd made it.
class Listener {
 public:
  // Uses `activated` if it is valid, else binds `path`, replacing a socket that a killed daemon left.
  Listener(const std::string& path, support::UniqueFd activated);
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  ~Listener();

  support::UniqueFd take_socket() { return std::move(socket_); }

 private:
  SocketClaim claim_;
  support::UniqueFd socket_;
  std::string bound_path_;
};

}  // namespace cuev::daemon
