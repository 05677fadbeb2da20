#include "client/event/monitor/stuck_streams.hpp"

#include <unistd.h>

#include <cstdio>

#include "client/base/warnings.hpp"
#include "client/event/core/event_core.hpp"
#include "client/event/monitor/event_monitor.hpp"
#include "support/format.hpp"

namespace cuev::detail {
namespace {

constexpr std::chrono::seconds kStalledAfter{2};
constexpr std::chrono::seconds kLongestExit{10};

}  // namespace

void StalledRecords::look(std::chrono::nanoseconds elapsed, const proto::ProcessInfo& culprit) {
  since_check_ += elapsed;
  if (since_check_ < kStalledAfter) return;
  since_check_ = {};
  std::map<EventId, std::uint64_t> pending;
  for_each_open_event([&](EventCore& event) {
    if (!event.has_pending_record()) return;
    const std::uint64_t next = pending[event.event_id()] = event.state().observe().completed + 1;
    if (pending_before_[event.event_id()] == next) event.break_for(culprit);
  });
  pending_before_ = std::move(pending);
}

void ExitLimit::look(std::chrono::nanoseconds elapsed) {
  if (!status_) return;
  exiting_for_ += elapsed;
  if (exiting_for_ < kLongestExit) return;
  warn(
      support::format("cutting the exit of pid {} short after {} s, since a stream is stuck on a broken ipc "
                      "event, and freeing GPU memory waits for it",
                      ::getpid(), kLongestExit.count()));
  static_cast<void>(std::fflush(nullptr));
  ::_exit(*status_);
}

}  // namespace cuev::detail
