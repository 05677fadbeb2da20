#pragma once

#include "client/wait_note.hpp"

namespace cuev::detail {

// One step of a wait by an end of the channel whose event is `ready`. It may return early: whatever has
// changed, the caller's next look finds it.
inline void wait_out(const EventHold& ready, const Need& need, Pacer& pacer,
                     std::optional<EventHold::Vigil>& vigil) {
  constexpr std::chrono::microseconds shortest_shown{25};
  if (vigil && vigil->need() != need) vigil.reset();
  if (need.is_announced) {
    need.event->wait_quietly(need.wish.ticket, need.stage, pacer);
    return;
  }
  ready.require_daemon_if_ipc();
  if (pacer.waited() >= shortest_shown) (vigil ? *vigil : vigil.emplace(need, "wait", false)).keep_up(pacer);
  pacer.nap();
}

}  // namespace cuev::detail
