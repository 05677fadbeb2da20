#include "client/dial.hpp"

#include <thread>

#include "client/interrupts.hpp"
#include "client/launcher.hpp"
#include "proto/rendezvous.hpp"
#include "support/text.hpp"

namespace cuev::detail {
namespace {

using namespace std::chrono_literals;
using proto::try_dial;
using support::concat;
using support::quote;
using support::UniqueFd;

// Returns an invalid socket if it lost the race to another daemon, which may itself be starting or leaving.
UniqueFd start_daemon(const std::string& path, support::Deadline deadline) {
  std::vector<std::string> unset{"NOTIFY_SOCKET", "LISTEN_PID", "LISTEN_FDS", "LISTEN_FDNAMES"};
  // It will serve processes that see other GPUs; but a Slurm job may use only its own.
  if (!proto::under_slurm()) unset.emplace_back("CUDA_VISIBLE_DEVICES");
  DaemonRun run({"--detach", "--socket", path, "--idle-exit", "60", "--log-level", "off"}, unset);

  // The pipe alone would not do: a child forked by another thread may be holding it open.
  for (bool ended = false; !ended && !deadline.passed();) {
    ended = run.read_output(20ms);
    if (UniqueFd socket = try_dial(path)) return socket;
    Interrupts::check();
  }
  if (const auto lines = run.lines(); !lines.empty()) {
    throw DaemonLost(concat("cannot start a daemon on ", quote(path), ": ", lines.back()));
  }
  return {};
}

}  // namespace

UniqueFd dial(const std::string& path, support::Deadline deadline) {
  const bool autostart = support::environment("CUEV_AUTOSTART") != "0";
  for (auto pause = 2ms;; pause = std::min(2 * pause, 100ms)) {
    UniqueFd socket = try_dial(path);
    if (!socket && autostart) socket = start_daemon(path, deadline);
    if (socket) return socket;
    if (deadline.passed()) {
      throw DaemonLost(concat("no daemon listens on ", quote(path),
                              autostart ? ", and none started in time; run cuevd by hand to see why"
                                        : "; start cuevd, or unset CUEV_AUTOSTART"));
    }
    std::this_thread::sleep_for(deadline.left(pause));
    Interrupts::check();
  }
}

}  // namespace cuev::detail
