#pragma once

#include <memory>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "proto/event_state.hpp"
#include "support/deadline.hpp"

namespace cuev::detail {

class EventHold;
class Session;

using EventHolds = std::unordered_set<std::shared_ptr<EventHold>>;

// Does for a process's events what the daemon did before it went: notices who has left, and applies the
// rules.
//
// Every holder has one, and any of them may die or stop half way. So none counts on another's work: each
// keeps its own list of an event's holder entries, and handles every departure itself. No holder entry or
// slot is given out any more, which makes a repeat harmless.
class Guardian {
 public:
  explicit Guardian(const Session& session);

  // Looks at the events of `holds`, once the daemon has ended, and within a small share of a core.
  void watch(const EventHolds& holds);

 private:
  struct Ward {
    proto::EventState state;
    const proto::IssueLine* facts;
    std::vector<std::uint32_t> holders = {};
    proto::Health announced = proto::Health::open;
    std::uint64_t round = 0;  // the latest in which this process held it
  };

  void follow(const EventHolds& holds);
  void look_after(Ward& ward);
  void see_off(const Ward& ward, std::uint32_t holder);
  bool has_gone(std::uint32_t holder);
  [[nodiscard]] bool has_recorder(const Ward& ward) const;
  bool may_get_recorder(const Ward& ward);

  const Session& session_;
  const proto::Table& table_;
  std::unordered_map<std::uint64_t, Ward> wards_;  // by generation
  std::unordered_map<std::uint64_t, bool> alive_;  // by client, for one round
  std::uint64_t round_ = 0;
  support::Clock::time_point next_round_;
};

}  // namespace cuev::detail
