#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "support/deadline.hpp"
#include "support/unique_fd.hpp"

namespace cuev::detail {

// A run of the `cuevd` that was installed with this library, else of the one on the PATH.
// Its standard output and error are collected.
class DaemonProcess {
 public:
  // The program gets this process's environment. Each of `changes` is NAME=VALUE, or a NAME to leave out.
  DaemonProcess(std::vector<std::string> arguments, std::vector<std::string> changes);
  DaemonProcess(const DaemonProcess&) = delete;
  DaemonProcess& operator=(const DaemonProcess&) = delete;
  ~DaemonProcess();

  // Reads for up to `most`. Returns true once the output has ended.
  bool read_output(std::chrono::milliseconds most);

  // Reads until the program says that it is ready, or ends. Returns false at the deadline.
  bool await_readiness(support::Deadline deadline);

  // What it has failed with, if it has.
  [[nodiscard]] std::optional<std::string> failure() const;

  // The output so far, by lines.
  [[nodiscard]] std::vector<std::string> lines() const;

  // Waits for the program to end. Returns the signal that ended it, or 0.
  int finish();

  // Ends the program if it is still running. Only for one that does not detach.
  void kill() const;

 private:
  pid_t pid_ = 0;
  support::UniqueFd pipe_;
  std::string output_;
};

}  // namespace cuev::detail
