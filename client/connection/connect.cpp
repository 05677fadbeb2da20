#include "client/connection/connect.hpp"

#include <thread>

#include "client/process/daemon_process.hpp"
#include "client/wait/interrupts.hpp"
#include "proto/socket_path.hpp"
#include "support/format.hpp"
#include "support/text.hpp"

namespace cuev::detail {
namespace {

using namespace std::chrono_literals;
using proto::try_connect;
using support::quote;
using support::UniqueFd;

bool may_start_daemons() { return support::environment("CUEV_AUTOSTART") != "0"; }

DaemonProcess run_daemon(const std::string& path, std::vector<std::string> flags) {
  flags.insert(flags.end(), {"--detach", "--socket", path, "--idle-exit", "60", "--log-level", "off"});
  std::vector<std::string> unset;
  // It will serve processes that see other GPUs; but a job may use only its own.
  if (!proto::in_a_job()) unset.emplace_back("CUDA_VISIBLE_DEVICES");
  return {std::move(flags), std::move(unset)};
}

// Returns an invalid socket if it lost the race to another daemon, which may itself be starting or leaving.
UniqueFd start_daemon(const std::string& path, support::Deadline deadline) {
  DaemonProcess run = run_daemon(path, {});

  // The pipe alone would not do: a child forked by another thread may be holding it open.
  for (bool ended = false; !ended && !deadline.passed();) {
    ended = run.read_output(20ms);
    if (UniqueFd socket = try_connect(path)) return socket;
    Interrupts::check();
  }
  if (const auto lines = run.lines(); !lines.empty()) {
    throw DaemonLost(support::format("cannot start a daemon on {}: {}", quote(path), lines.back()));
  }
  return {};
}

}  // namespace

UniqueFd connect_or_start(const std::string& path, support::Deadline deadline) {
  const bool autostart = may_start_daemons();
  for (auto pause = 2ms;; pause = std::min(2 * pause, 100ms)) {
    UniqueFd socket = try_connect(path);
    if (!socket && autostart) socket = start_daemon(path, deadline);
    if (socket) return socket;
    if (deadline.passed()) {
      throw DaemonLost(support::format("no daemon listens on {}{}", quote(path),
                                       autostart ? ", and none started in time; run cuevd by hand to see why"
                                                 : "; start cuevd, or unset CUEV_AUTOSTART"));
    }
    std::this_thread::sleep_for(deadline.left(pause));
    Interrupts::check();
  }
}

void start_standby(const std::string& path, support::Deadline deadline) {
  if (!may_start_daemons()) return;
  try {
    run_daemon(path, {"--stand-by"}).await_readiness(deadline);
  } catch (const DaemonLost&) {
    // Expected: there is no cuevd here, as in a container with only the library.
  } catch (const LimitExceeded&) {
    // Expected: the daemon asks the next client again.
  }
}

}  // namespace cuev::detail
