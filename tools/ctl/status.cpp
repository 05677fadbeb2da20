#include <unistd.h>

#include <iostream>
#include <set>

#include "support/format.hpp"
#include "tools/ctl/mps/mps_control.hpp"
#include "tools/ctl/output.hpp"
#include "tools/ctl/processes.hpp"
#include "tools/ctl/snapshot_index.hpp"

namespace cuev::ctl {
namespace {

// The folder of an MPS daemon that the daemon or a client was started with. If they are out of sight, this
// process's is the best guess.
Json mps_of(const SnapshotIndex& index) {
  std::set<std::string> folders;
  const auto add = [&](std::uint32_t pid) {
    folders.insert(
        environment_of(index.has_our_pids() ? static_cast<pid_t>(pid) : ::getpid(), kMpsFolderVariable));
  };
  add(index.snapshot().daemon.pid);
  for (const auto& [key, process] : index.processes()) add(process.pid);
  for (const std::string& folder : folders) {
    if (const MpsControl mps(folder); mps.is_running()) return mps.folder().native();
  }
  return nullptr;
}

Json status_of(const SnapshotIndex& index) {
  const proto::Snapshot& snapshot = index.snapshot();
  Json daemon{{"socket", index.socket()},   {"version", snapshot.daemon.version},
              {"pid", snapshot.daemon.pid}, {"uptime_seconds", seconds_from_ms(snapshot.daemon.uptime_ms)},
              {"limits", Json::array()},    {"gpus", Json::array()},
              {"clients", Json::array()},   {"mps", mps_of(index)}};
  for (const auto& usage : snapshot.usage)
    daemon["limits"].push_back({{"what", usage.what}, {"used", usage.used}, {"limit", usage.limit}});
  for (const auto& gpu : snapshot.gpus) {
    daemon["gpus"].push_back({{"uuid", gpu.uuid},
                              {"ipc_events", gpu.ipc_events},
                              {"ipc_limit", gpu.ipc_limit},
                              {"buffer_bytes", gpu.buffer_bytes},
                              {"busy_seconds", seconds_from_ms(gpu.busy_ms)}});
  }
  for (const auto& [key, process] : index.processes()) {
    daemon["clients"].push_back({{"pid", process.pid},
                                 {"program", process.program},
                                 {"holds", process.openings},
                                 {"state", index.is_stopped(process) ? "stopped" : "running"}});
  }
  return daemon;
}

// The headings are the keys.
std::string section(const Json& list, const char* if_empty) {
  if (list.empty()) return support::format("\n{}\n", if_empty);
  std::vector<std::vector<std::string>> rows(1);
  for (const auto& field : list.front().items()) {
    std::string& heading = rows.front().emplace_back(field.key());
    for (char& letter : heading) letter = letter == '_' ? ' ' : static_cast<char>(std::toupper(letter));
  }
  for (const Json& entry : list) std::ranges::transform(entry, std::back_inserter(rows.emplace_back()), cell);
  return '\n' + table(rows);
}

}  // namespace

void status(const Options& options) {
  Json daemons = Json::array();
  for (const SnapshotIndex& index : index_snapshots(options)) daemons.push_back(status_of(index));
  if (options.json) return print({{"daemons", daemons}});
  const char* gap = "";
  for (const Json& daemon : daemons) {
    std::cout << std::exchange(gap, "\n") << "cuevd " << cell(daemon["version"]) << " at "
              << cell(daemon["socket"]) << ", pid " << daemon["pid"] << ", up "
              << duration_text(daemon["uptime_seconds"]) << '\n'
              << (daemon["mps"].is_null()
                      ? "MPS is not in use.\n"
                      : support::format("MPS is in use, through {}.\n", cell(daemon["mps"])))
              << section(daemon["limits"], "No limits.")
              << section(daemon["gpus"], "The daemon has used no GPU. Counters and host buffers need none.")
              << section(daemon["clients"], "No clients.");
  }
}

}  // namespace cuev::ctl
