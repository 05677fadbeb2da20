#pragma once

#include <cuev/errors.hpp>

#include "proto/event_state.hpp"

namespace cuev::detail {

// The same for every opening of an event.
struct EventId {
  std::uint64_t table = 0;
  std::uint64_t object = 0;

  auto operator<=>(const EventId&) const = default;
};

// A `PeerLost` that says what it is about, so that it can count as telling the program.
class EventEnded : public PeerLost {
 public:
  EventEnded(const std::string& message, EventId its_event, const proto::ProcessInfo& who)
      : PeerLost(message), event(its_event), culprit_pid(who.pid), is_upstream(who.is_upstream) {}

  EventId event;
  std::uint32_t culprit_pid;
  bool is_upstream;
  bool is_for_earlier_wait = false;  // and not about the call that throws it
};

}  // namespace cuev::detail
