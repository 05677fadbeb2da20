#pragma once

#include <cstdint>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "support/unique_fd.hpp"

namespace cuev::daemon {

// The driver's files under /dev/shm, which a killed daemon leaves behind. They are listed in the socket's
// lock file, for the next daemon to remove. Their names would not do alone: those hold a pid, which comes
// back, and which a process in another container may have too. Thread-safe.
//
//   cuevd boot ID           the first line, which tells the machine
//   file NAME INODE-BIRTH   one that the daemon has mapped
//   coming PID NANOSECONDS  the driver was about to make one, at that time of day
class DriverFiles {
 public:
  static std::string this_boot();

  // None unless a daemon wrote the file. Not for a file that this process has locked.
  static std::optional<std::string> boot_in(const std::string& lock_file);

  static void remove_listed_in(int lock_file);

  // Removes what the lock file lists, and from now on keeps this daemon's list there.
  void take_over(int lock_file);

  // Call these around a context's first event. Throws `LimitExceeded` if /dev/shm is full.
  void before_first_event();
  void after_first_event();

  // Events that are open keep working, but no more can be opened.
  void remove_own();

 private:
  void save() const;

  std::mutex mutex_;
  support::UniqueFd list_;
  std::string mapped_;
  std::string coming_;
  int expected_ = 0;
};

}  // namespace cuev::daemon
