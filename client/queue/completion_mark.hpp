#pragma once

#include "client/event/core/event_core.hpp"

namespace cuev::detail {

// A ticket that can be looked at without its event, even once that has gone. A slot's word is never reset,
// and a break raises it, so this is reached when the ticket has completed or never will.
struct CompletionMark {
  std::uint64_t slot = 0;
  std::uint64_t word = 0;

  static CompletionMark of(const EventCore& event, std::uint64_t ticket) {
    return {event.ref().slot, event.state().word_for(ticket)};
  }

  [[nodiscard]] bool is_reached(const proto::Table& table) const {
    return slot < table.layout().events &&
           static_cast<std::int64_t>(table.completed(static_cast<std::uint32_t>(slot)).word - word) >= 0;
  }
};

}  // namespace cuev::detail
