// How a thread waits for a ticket: it spins, then sleeps until the ticket is issued, and then naps until it
// has completed. None of it needs CUDA.
#pragma once

#include <cstdint>

#include "client/event/core/event_core.hpp"
#include "client/wait/backoff.hpp"

namespace cuev::detail {

// A wait that has spun for this long shows in the table.
inline constexpr std::chrono::milliseconds kLongSpin{1};

// Whether the ticket has completed. Throws if it never will.
[[nodiscard]] bool query_ticket(EventCore& event, std::uint64_t ticket);

// As `SharedEvent::synchronize`. Returns the newest completed ticket.
std::uint64_t synchronize_ticket(EventCore& event, std::uint64_t ticket, Backoff backoff);

// The same for any stage, as a step of a call that has a `CallGuard`.
std::uint64_t wait_for_ticket(EventCore& event, std::uint64_t ticket, Stage stage, Backoff& backoff);

// For a channel, which explains a failure in its own words. Also returns when the event ends or is closed.
// False if the time is up.
bool wait_quietly(EventCore& event, std::uint64_t ticket, Stage stage, Backoff& backoff);

}  // namespace cuev::detail
