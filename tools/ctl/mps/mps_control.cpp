#include "tools/ctl/mps/mps_control.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <fstream>
#include <iterator>
#include <sstream>

#include "support/child_process.hpp"
#include "support/format.hpp"
#include "support/system_error.hpp"
#include "support/text.hpp"
#include "support/unique_fd.hpp"
#include "tools/ctl/processes.hpp"

namespace cuev::ctl {
namespace {

constexpr std::chrono::seconds kMpsAnswerTimeout{10};

std::vector<pid_t> pids_in(const std::optional<std::string>& answer) {
  std::istringstream text(answer.value_or(""));
  return {std::istream_iterator<pid_t>(text), {}};
}

bool is_of_mps(pid_t pid) {
  const auto process = find_process(pid);
  return process && process->name.starts_with("nvidia-cuda-mps");
}

}  // namespace

MpsControl::MpsControl(const std::string& folder) : folder_(folder.empty() ? "/tmp/nvidia-mps" : folder) {}

MpsControl MpsControl::of_environment() { return MpsControl(support::environment(kMpsFolderVariable)); }

bool MpsControl::answers() const { return ask("get_server_list").has_value(); }

bool MpsControl::is_running() const {
  pid_t pid = 0;
  std::ifstream(folder_ / "nvidia-cuda-mps-control.pid") >> pid;
  return is_of_mps(pid) || answers();
}

std::vector<pid_t> MpsControl::servers() const { return pids_in(ask("get_server_list")); }

std::map<pid_t, pid_t> MpsControl::clients() const {
  std::map<pid_t, pid_t> found;
  for (const pid_t server : servers()) {
    if (!is_of_mps(server)) continue;
    for (const pid_t client : pids_in(ask(support::format("get_client_list {}", server))))
      found[client] = server;
  }
  return found;
}

void MpsControl::terminate_clients(const std::vector<pid_t>& pids) const {
  if (pids.empty()) return;
  for (const auto& [client, server] : clients()) {
    if (std::ranges::count(pids, client) != 0)
      std::ignore = ask(support::format("terminate_client {} {}", server, client));
  }
}

void MpsControl::quit() const { std::ignore = ask("quit"); }

std::optional<std::string> MpsControl::ask(const std::string& command) const {
  std::error_code absent;
  if (!std::filesystem::exists(folder_ / "control", absent)) return std::nullopt;
  const support::UniqueFd input(::memfd_create("cuev-mps-command", MFD_CLOEXEC));
  const support::UniqueFd output(::memfd_create("cuev-mps-answer", MFD_CLOEXEC));
  const std::string line = command + '\n';
  if (!input || !output || ::pwrite(input.get(), line.data(), line.size(), 0) < 0)
    support::throw_errno("write a command for MPS");

  support::ChildProcess program([&]() -> int {
    ::dup2(input.get(), STDIN_FILENO);
    ::dup2(output.get(), STDOUT_FILENO);
    ::dup2(output.get(), STDERR_FILENO);
    ::setenv(kMpsFolderVariable, folder_.c_str(), 1);
    support::exec({kMpsProgram});
  });
  if (program.wait(support::Deadline(kMpsAnswerTimeout)) != 0) return std::nullopt;
  std::string answer;
  std::getline(std::ifstream(support::format("/proc/self/fd/{}", output.get())), answer, '\0');
  return answer;
}

}  // namespace cuev::ctl
