// What an event says when a ticket does not come.
#pragma once

#include <chrono>
#include <string>

#include "client/event/core/event_core.hpp"
#include "client/event/core/event_ended.hpp"

namespace cuev::detail {

// Such as `pid 12 (train.py)`.
std::string describe(const proto::ProcessInfo& who);
std::string last_recorder(const EventCore& event);
// "died", or what the last recorder failed with.
std::string how_it_died(const EventCore& event);
// Who broke it, and how. `role` is what to call a recorder.
std::string explain_break(const EventCore& event, const char* role);

// These two are in the words of the event's channel, if it has one. The first follows "has waited 60 s for".
std::string explain_wait(const EventCore& event, WaitTarget target);
EventEnded broken_error(const EventCore& event, std::uint64_t ticket);
// Whether a library on top of cuev has its own words for the event's waits.
bool has_described_waits(const EventCore& event);

[[noreturn]] void throw_ended(const EventCore& event, std::uint64_t ticket, proto::Health health);
[[noreturn]] void throw_daemon_lost(const EventCore& event);
[[noreturn]] void throw_timeout(const EventCore& event, std::uint64_t ticket,
                                std::chrono::nanoseconds timeout);

inline void require_daemon_if_ipc(const EventCore& event) {
  if (event.is_cut_off()) throw_daemon_lost(event);
}

inline void require_recordable(const EventCore& event) {
  if (event.state().broken()) throw_ended(event, event.state().issued() + 1, proto::Health::broken);
}

}  // namespace cuev::detail
