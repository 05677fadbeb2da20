#include "tools/ctl/processes.hpp"

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>

#include "support/format.hpp"

namespace cuev::ctl {
namespace {

// Empty if the process has gone.
std::map<std::string, std::string> status_fields(pid_t pid) {
  std::map<std::string, std::string> fields;
  std::ifstream status(support::format("/proc/{}/status", pid));
  for (std::string line; std::getline(status, line);) {
    if (const std::size_t end = line.find(":\t"); end != std::string::npos)
      fields[line.substr(0, end)] = line.substr(end + 2);
  }
  return fields;
}

}  // namespace

std::optional<ProcessInfo> find_process(pid_t pid) {
  auto fields = status_fields(pid);
  if (fields.empty()) return std::nullopt;
  const char state = fields["State"][0];
  // The state is the first thread's, and the others may outlive that.
  if (state == 'X' || (state == 'Z' && std::stoi(fields["Threads"]) <= 1)) return std::nullopt;
  return ProcessInfo{pid, std::stoi(fields["PPid"]), fields["Name"], state == 'T' || state == 't'};
}

std::vector<pid_t> descendants(const std::vector<pid_t>& spared) {
  std::multimap<pid_t, pid_t> children;
  for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
    const std::string name = entry.path().filename();
    if (std::isdigit(static_cast<unsigned char>(name[0])) == 0) continue;
    const auto process = find_process(std::stoi(name));
    if (process && std::ranges::count(spared, process->pid) == 0)
      children.emplace(process->parent, process->pid);
  }
  std::vector<pid_t> found{::getpid()};
  for (std::size_t next = 0; next < found.size(); ++next) {
    while (const auto child = children.extract(found[next])) found.push_back(child.mapped());
  }
  return {found.begin() + 1, found.end()};
}

bool has_default_action(pid_t pid, int signal) {
  auto fields = status_fields(pid);
  const auto has_signal = [&](const std::string& mask) {
    return ((std::strtoull(mask.c_str(), nullptr, 16) >> (signal - 1)) & 1) != 0;
  };
  return !has_signal(fields["SigCgt"]) && !has_signal(fields["SigIgn"]) && !has_signal(fields["SigBlk"]);
}

std::string environment_of(pid_t pid, const std::string& name) {
  std::ifstream settings(support::format("/proc/{}/environ", pid));
  for (std::string setting; std::getline(settings, setting, '\0');) {
    if (setting.starts_with(name + '=')) return setting.substr(name.size() + 1);
  }
  return {};
}

}  // namespace cuev::ctl
