#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "proto/table.hpp"
#include "support/deadline.hpp"

namespace cuev::detail {

class Condition;
class EventCore;
class Session;

// Serves all of a session's waits that have no thread of their own. Its one thread sleeps on a futex in the
// table, which a change to any of their events wakes, and naps while a GPU has one of them pending. That
// thread calls neither CUDA nor the daemon, and ends when it has had nothing to do for a while.
class Poller {
 public:
  enum class Logging { when_overdue, by_the_caller };

  static Poller& of(const EventCore& event);

  explicit Poller(Session& session);
  ~Poller();

  // Calls `callback` once, from here if the condition is ready already. Dropping the result ends the wait.
  [[nodiscard]] std::shared_ptr<void> watch(std::shared_ptr<Condition> condition,
                                            std::function<void()> callback, Logging logging);

 private:
  struct Watch;
  struct Round;

  [[nodiscard]] std::unique_lock<std::mutex> lock_in_turn();
  void forget(std::uint64_t id) noexcept;
  bool is_ready(Watch& watch, support::Clock::time_point now);
  std::unique_ptr<Watch> take_likeliest_if_ready();
  bool keeps_running(support::Clock::time_point now);
  bool look_at_some(Round& round);
  void look_at_all(Round& round);
  void rest(const Round& round, std::uint32_t wakes, support::Clock::time_point until) const;
  void run();

  Session& session_;
  std::uint32_t futex_index_;
  proto::PollerFutex& futex_;
  std::atomic<std::uint64_t> last_id_ = 0;
  std::mutex turnstile_;
  std::mutex mutex_;
  std::map<std::uint64_t, std::unique_ptr<Watch>> watches_;
  std::unordered_map<std::uint32_t, std::uint64_t> last_listener_;  // by slot; it may have gone
  bool running_ = false;
  support::Clock::time_point last_used_;
};

}  // namespace cuev::detail
