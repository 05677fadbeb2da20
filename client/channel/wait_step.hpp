#pragma once

#include "client/event/core/event_errors.hpp"
#include "client/event/core/wait_report.hpp"
#include "client/event/host_wait.hpp"
#include "client/event/open_event.hpp"
#include "client/wait/backoff.hpp"

namespace cuev::detail {

// One step of a wait by an end of the channel whose event is `ready`. It may return early: whatever has
// changed, the caller's next look finds it.
inline void wait_one_step(const OpenEvent& ready, const WaitDependency& dependency, Backoff& backoff,
                          std::optional<ExternalWait>& report) {
  constexpr std::chrono::microseconds shortest_shown{25};
  if (report && report->dependency() != dependency) report.reset();
  if (dependency.is_announced) {
    wait_quietly(*dependency.event, dependency.target.ticket, dependency.stage, backoff);
    return;
  }
  require_daemon_if_ipc(ready);
  if (backoff.waited() >= shortest_shown)
    (report ? *report : report.emplace(dependency, "wait", false)).refresh(backoff);
  backoff.nap();
}

}  // namespace cuev::detail
