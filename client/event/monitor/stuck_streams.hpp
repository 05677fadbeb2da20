// The driver never lets a stream past a dead process's record on an `ipc` event. These keep the rest of the
// process from waiting for such a stream for ever. Each `look` is given the time since the last.
#pragma once

#include <chrono>
#include <map>
#include <optional>

#include "client/event/core/event_ended.hpp"

namespace cuev::detail {

// Any later work may be queued behind the stream, so a record that stands still is taken to be.
class StalledRecords {
 public:
  void look(std::chrono::nanoseconds elapsed, const proto::ProcessInfo& culprit);

 private:
  std::map<EventId, std::uint64_t> pending_before_;  // tickets
  std::chrono::nanoseconds since_check_{};
};

// Destructors that wait for the GPU would hang the exit.
class ExitLimit {
 public:
  void start(int status) { status_ = status; }
  void look(std::chrono::nanoseconds elapsed);

 private:
  std::optional<int> status_;
  std::chrono::nanoseconds exiting_for_{};
};

}  // namespace cuev::detail
