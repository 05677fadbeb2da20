#pragma once

#include <sys/stat.h>

#include <boost/interprocess/sync/file_lock.hpp>
#include <cuev/errors.hpp>
#include <filesystem>

#include "support/unique_fd.hpp"

namespace cuev::daemon {

class AlreadyRunning : public Error {
 public:
  explicit AlreadyRunning(const std::string& socket);
};

// The right to be the one daemon on a socket: a lock on the file beside it. Removes the file when it goes,
// but never the folder, which a container may have mounted.
class SocketLock {
 public:
  static constexpr const char* kSuffix = ".lock";

  // Throws `AlreadyRunning` if another daemon has the lock.
  explicit SocketLock(std::string socket);
  SocketLock(const SocketLock&) = delete;
  SocketLock& operator=(const SocketLock&) = delete;
  ~SocketLock();

  // Takes the lock again if its file has been deleted, and returns whether it did. Throws as above.
  bool renew();

  // Removes the socket that a killed daemon left, if there is one. Throws if anything else has the path.
  void clear_socket() const;

  // For when the socket stays, since stale files are found through their lock files.
  void keep_file() { locked_ = false; }

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  // Closing any descriptor of the file drops the lock.
  [[nodiscard]] int fd() const { return file_.get(); }

 private:
  [[nodiscard]] bool is_intact() const;
  bool try_lock();

  std::string socket_;
  std::filesystem::path path_;
  bool locked_ = false;
  support::UniqueFd file_;
  boost::interprocess::file_lock lock_;
};

// Whether `path` still leads to `file`.
bool leads_to(const char* path, const struct stat& file);

}  // namespace cuev::daemon
