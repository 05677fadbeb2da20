#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <set>

#include "support/deadline.hpp"

namespace cuev::detail {

class ContextMapping;
class EventCore;
class Session;

// Notices when a context that events are used in is lost while the process lives on, which the daemon cannot
// see. It has a thread of its own, because the event monitor must never be held up by the driver. That thread
// asks the driver only while somebody depends on the answer.
class ContextLossMonitor {
 public:
  // The newest ticket that one opening has recorded in one context.
  using LastTicket = std::atomic<std::uint64_t>;

  explicit ContextLossMonitor(Session& session) : session_(session) {}

  // The ticket lasts until `forget`, and so must the opening.
  LastTicket& follow(EventCore& event, ContextMapping& mapping);
  void forget(EventCore& event);

  // Makes no more calls, so that none runs while the driver shuts down.
  void stop(support::Deadline deadline);

 private:
  struct Use {
    LastTicket last_ticket{0};
    std::uint64_t completed_before = UINT64_MAX;
  };

  void run();
  std::set<ContextMapping*> suspects();
  void report_loss(const ContextMapping& mapping, bool faulted);

  Session& session_;
  std::timed_mutex asking_;
  std::atomic<bool> stopped_{false};
  std::mutex mutex_;
  std::map<EventCore*, std::map<ContextMapping*, Use, std::less<>>> uses_;
  bool running_ = false;
};

}  // namespace cuev::detail
