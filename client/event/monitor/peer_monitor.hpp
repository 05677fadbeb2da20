#pragma once

#include <memory>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "proto/event_state.hpp"
#include "support/deadline.hpp"

namespace cuev::detail {

class EventCore;
class Session;

using EventSet = std::unordered_set<std::shared_ptr<EventCore>>;

// Does for a process's events what the daemon did before it went: notices who has left, and applies the
// rules.
//
// Every holder has one, and any of them may die or stop half way. So none counts on another's work: each
// keeps its own list of an event's holder entries, and handles every departure itself. No holder entry or
// slot is given out any more, which makes a repeat harmless.
class PeerMonitor {
 public:
  explicit PeerMonitor(const Session& session);

  // Looks at the events of `open_events`, once the daemon has ended, and within a small share of a core.
  void watch(const EventSet& open_events);

 private:
  struct TrackedEvent {
    proto::EventState state;
    const proto::IssueLine* issue;
    std::vector<std::uint32_t> holders = {};
    proto::Health announced = proto::Health::open;
    std::uint64_t round = 0;  // the latest in which this process held it
  };

  void follow(const EventSet& open_events);
  void update(TrackedEvent& event);
  void handle_departure(const TrackedEvent& event, std::uint32_t holder);
  bool has_gone(std::uint32_t holder);
  [[nodiscard]] bool has_recorder(const TrackedEvent& event) const;
  bool may_get_recorder(const TrackedEvent& event);

  const Session& session_;
  const proto::Table& table_;
  std::unordered_map<std::uint64_t, TrackedEvent> events_;  // by generation
  std::unordered_map<std::uint64_t, bool> alive_;           // by client, for one round
  std::uint64_t round_ = 0;
  support::Clock::time_point next_round_;
};

}  // namespace cuev::detail
