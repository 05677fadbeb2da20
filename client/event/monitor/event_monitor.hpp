#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>
#include <vector>

#include "client/connection/session.hpp"
#include "client/event/core/event_core.hpp"
#include "client/event/core/event_ended.hpp"
#include "client/event/monitor/peer_monitor.hpp"

namespace cuev::detail {

// Keeps a session's events, and does for them on its thread what no caller is there to do: finishes their
// closes, runs `on_broken` callbacks, and once the daemon has gone notices other processes' deaths.
class EventMonitor final : public SessionTask {
 public:
  using BreakCallback = std::function<void(const EventEnded&)>;

  explicit EventMonitor(Session& session) : session_(session) { session.set_task(*this); }

  // Throws `DaemonLost` if the session has ended, since the holder entry may have been given up.
  void add(std::shared_ptr<EventCore> event);
  // Gives the opening back to the daemon: now, or once its calls have returned and its GPU work has retired.
  void close(const std::shared_ptr<EventCore>& event);
  void subscribe(std::shared_ptr<EventCore> event, std::weak_ptr<BreakCallback> callback);
  // None retires during the visit.
  void for_each(const std::function<void(EventCore&)>& visit);

  std::optional<std::chrono::milliseconds> longest_sleep() override;
  std::unordered_set<std::uint32_t> on_hang_up() override;
  bool run_once() override;
  // Waits for pending records, then marks every event as left on purpose.
  void prepare_for_exit(support::Deadline deadline) override;

 private:
  struct Subscriber {
    std::shared_ptr<EventCore> event;
    std::weak_ptr<BreakCallback> callback;
  };

  bool finish_if_retired(const std::shared_ptr<EventCore>& event);
  void notify_subscribers();

  Session& session_;
  std::mutex mutex_;
  EventSet events_;
  std::optional<PeerMonitor> peers_;  // once the daemon has hung up
  std::vector<std::shared_ptr<EventCore>> closing_;
  support::Clock::time_point last_close_;
  std::vector<Subscriber> subscribers_;
};

// Of every session. Each keeps its holder entry during the visit, which must neither open nor close any.
void for_each_open_event(const std::function<void(EventCore&)>& visit);

// Makes this process's end count as a death for all that it has open.
void report_process_failure(std::string_view cause);

}  // namespace cuev::detail
