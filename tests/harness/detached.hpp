#pragma once

#include <csignal>
#include <cuev/cuev.hpp>

#include "tests/harness/processes.hpp"

namespace cuev::test {

// For the daemons, standbys and helpers that clients start. The test's process adopts them.
class DetachedTest : public testing::Test {
 protected:
  void TearDown() override;

  // Only in a child, whose environment is its own.
  Client connect(const Environment& environment = {});

  // The same, as a task of a Slurm job's step.
  Client connect_in_step(int step, const Environment& environment = {});

  // Starts nothing.
  [[nodiscard]] Client look_in() const {
    return Client::connect({.socket = socket, .timeout = kLongTimeout});
  }

  // Throws if there is none, since a signal to pid 0 would reach the whole test run.
  [[nodiscard]] pid_t daemon_pid() const;

  // Those that were given `flag`.
  static std::vector<pid_t> detached(const std::string& flag = "--detach");

  // As Slurm does once the step's tasks have ended.
  static void end_step(int step, int signal = SIGKILL);

  // What the job keeps in /dev/shm for this socket.
  [[nodiscard]] std::vector<std::filesystem::path> stored_folders(const Environment& environment = {}) const;

  std::string job = "77";
  TempFolder folder;
  std::string socket = folder / "run/cuevd.sock";
};

}  // namespace cuev::test
