#pragma once

#include <cuev/queue.hpp>

#include "client/channel/owned_event.hpp"
#include "client/event/core/wait_report.hpp"
#include "client/queue/queue_wording.hpp"
#include "proto/queue.hpp"

namespace cuev::detail {

// How one attempt at a put or a get came out.
enum class Attempt {
  over,
  must_sleep,  // whoever changes that will wake the sleepers
  must_poll,   // a GPU or the daemon will change it
};

// What one side of a queue shares with the other: its control memory, and a counter for each side to sleep
// on. Neither counter ever has a ticket. Producers count as recorders of `items` and consumers as recorders
// of `room`, so the rules for events tell each side how the other has left.
class QueueCore {
 public:
  enum class Side { producer, consumer };

  QueueCore(const OpenObject& queue, const OpenResult& opened);

  [[nodiscard]] const OpenObject& queue() const { return queue_; }
  [[nodiscard]] bool is_kept() const { return is_kept_; }
  [[nodiscard]] const proto::QueueState& state() const { return state_; }
  [[nodiscard]] const std::shared_ptr<const QueueWording>& wording() const { return wording_; }
  // The event on which that side waits.
  [[nodiscard]] OpenEvent& event_of(Side side) const { return side == Side::consumer ? *items_ : *room_; }

  template <class Operation>
  [[nodiscard]] OpenResult request(const Operation& operation) const {
    return {queue_.connection(), queue_.session().call(operation, queue_.connection().endpoint->timeout)};
  }

  // From `join` until `leave`, the other side counts on this holder.
  void join(Side side);
  void leave(Side side);
  // For a thread that is waiting on the other side, for as long as it takes. If no other thread has been on
  // `side`, nothing will come from there meanwhile.
  void leave_if_waiting_alone(Side side, const Backoff& backoff);

  // Marks its openings as an exit would.
  void expect_end_of(pid_t pid) const;
  // The same for those that it has yet to make, as a worker that is still starting does.
  void tell_daemon_of_end(pid_t pid) const;

  // How the other side has left, or `open` if any of it is there or may come. With `awaits_newcomers`, every
  // newcomer may. Call it before the attempt whose failure it is to explain.
  [[nodiscard]] proto::Health fate_of_peers(Side side, bool awaits_newcomers = false) const;
  static bool is_failure(proto::Health fate) {
    return fate != proto::Health::open && fate != proto::Health::closed;
  }
  [[noreturn]] void throw_peers_lost(Side side, proto::Health fate) const;
  [[noreturn]] void throw_timeout(Side side, Timeout timeout) const;

  // Repeats `attempt` until it is over. False if the time is up first.
  bool retry(Side side, Backoff& backoff, const std::function<Attempt()>& attempt) const;
  [[nodiscard]] WaitDependency dependency(Side side, Attempt attempt) const;

  // Ends the opening of the queue, and then those of its events. With a cause, it counts as a death.
  void close(std::optional<std::string_view> cause);

 private:
  struct Role {
    std::atomic<bool> is_joined{false};
    std::atomic<const void*> only_thread{nullptr};  // the core itself once there have been several
    std::shared_ptr<OpenEvent> as_recorder;
  };

  Role& role_of(Side side) { return roles_.at(static_cast<std::size_t>(side)); }
  void join_now(Side side);

  const OpenObject& queue_;
  bool is_kept_;
  support::Mapping control_;
  proto::QueueState state_;
  std::shared_ptr<const QueueWording> wording_;
  OwnedEvent items_;
  OwnedEvent room_;
  std::mutex roles_mutex_;
  std::array<Role, 2> roles_;
};

}  // namespace cuev::detail
