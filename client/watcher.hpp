#pragma once

#include <cuev/errors.hpp>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "client/guardian.hpp"
#include "support/deadline.hpp"
#include "support/unique_fd.hpp"

namespace cuev::detail {

using BrokenCallback = std::function<void(const PeerLost&)>;

// Keeps a session's events, and does for them what no caller is there to do: finishes their closes, runs
// `on_broken` callbacks, and notices the daemon's end, and after that other processes' deaths. It never calls
// CUDA.
class Watcher {
 public:
  explicit Watcher(Session& session);

  // Throws `DaemonLost` if the session has ended, since the holder entry may have been given up.
  void add(std::shared_ptr<EventHold> hold, bool has_seat);

  // Gives the hold back to the daemon: now, or once its calls have returned and its GPU work has retired.
  void close(const std::shared_ptr<EventHold>& hold);

  void subscribe(std::shared_ptr<EventHold> hold, std::weak_ptr<BrokenCallback> callback);

  // None retires during the visit.
  void for_each(const std::function<void(EventHold&)>& visit);

  // Waits for pending records, then marks every event as left on purpose.
  void prepare_for_exit(support::Deadline deadline);

  // The background thread. Returns when the daemon has gone and the last event is closed.
  void run();
  void wake() const;
  [[nodiscard]] int wake_fd() const { return wake_.get(); }

 private:
  struct Subscriber {
    std::shared_ptr<EventHold> hold;
    std::weak_ptr<BrokenCallback> callback;
  };

  void give_up_unanswered_seats() const;
  bool wait_for_work();
  bool finish_if_retired(const std::shared_ptr<EventHold>& hold);
  void notify_subscribers();

  Session& session_;
  support::UniqueFd wake_;
  std::mutex mutex_;
  EventHolds holds_;
  std::optional<Guardian> guardian_;  // once the daemon has hung up
  std::vector<std::shared_ptr<EventHold>> closing_;
  support::Clock::time_point last_close_;
  std::vector<Subscriber> subscribers_;
};

}  // namespace cuev::detail
