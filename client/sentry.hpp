#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <set>

#include "support/deadline.hpp"

namespace cuev::detail {

class ContextView;
class EventHold;
class Session;

// Notices when a context that events are used in is lost while the process lives on, which the daemon cannot
// see. It has a thread of its own, because the event monitor must never be held up by the driver. That thread
// asks the driver only while somebody depends on the answer.
class Sentry {
 public:
  // The newest ticket that one hold has recorded in one context.
  using Trail = std::atomic<std::uint64_t>;

  explicit Sentry(Session& session) : session_(session) {}

  // The trail lasts until `forget`, and so must the hold.
  Trail& follow(EventHold& hold, ContextView& view);
  void forget(EventHold& hold);

  // Makes no more calls, so that none runs while the driver shuts down.
  void stop(support::Deadline deadline);

 private:
  struct Use {
    Trail last_ticket{0};
    std::uint64_t completed_before = UINT64_MAX;
  };

  void run();
  std::set<ContextView*> suspects();
  void report_loss(const ContextView& view, bool faulted);

  Session& session_;
  std::timed_mutex asking_;
  std::atomic<bool> stopped_{false};
  std::mutex mutex_;
  std::map<EventHold*, std::map<ContextView*, Use, std::less<>>> uses_;
  bool running_ = false;
};

}  // namespace cuev::detail
