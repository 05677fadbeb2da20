// Talks to the control daemon of NVIDIA's Multi-Process Service, through the program that the driver ships.
#pragma once

#include <sys/types.h>

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace cuev::ctl {

inline constexpr const char* kMpsProgram = "nvidia-cuda-mps-control";
inline constexpr const char* kMpsFolderVariable = "CUDA_MPS_PIPE_DIRECTORY";

class MpsControl {
 public:
  // `folder` is a value of CUDA_MPS_PIPE_DIRECTORY. An empty one means the driver's default.
  explicit MpsControl(const std::string& folder);

  // The one that CUDA would use in this process.
  static MpsControl of_environment();

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }
  [[nodiscard]] bool answers() const;

  // True also if it is stuck, or if its program is not on this process's PATH.
  [[nodiscard]] bool is_running() const;

  [[nodiscard]] std::vector<pid_t> servers() const;

  // The server of each process that has a context. It leaves out a server of another PID namespace, whose
  // numbers mean other processes here.
  [[nodiscard]] std::map<pid_t, pid_t> clients() const;

  // Ends the GPU work of those that are clients, for good. Only then is it safe for a signal to kill them.
  void terminate_clients(const std::vector<pid_t>& pids) const;

  // Stops the daemon and its servers, which wait for their clients to exit.
  void quit() const;

 private:
  // None if there is no daemon, or if it does not answer in time.
  [[nodiscard]] std::optional<std::string> ask(const std::string& command) const;

  std::filesystem::path folder_;
};

}  // namespace cuev::ctl
