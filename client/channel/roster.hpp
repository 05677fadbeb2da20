#pragma once

#include <vector>

#include "client/channel/channel_hold.hpp"

namespace cuev::detail {

// A consumer, as the producer sees it.
struct Reader {
  Reader(std::shared_ptr<EventHold> event, std::uint64_t event_id, std::uint64_t first_ticket)
      : done(std::move(event)), id(event_id), first(first_ticket), finished(first_ticket - 1) {}

  [[nodiscard]] std::uint64_t done_ticket(std::uint64_t message) const { return message - first + 1; }

  OwnedEvent done;
  std::uint64_t id;
  std::uint64_t first;
  std::uint64_t finished;  // it is known to need no message up to this one
  bool tied = false;
};

// The consumers that the producer knows of.
struct Roster {
  // Looks at every place, and opens the events of the newcomers. That asks the daemon, so hold no lock.
  [[nodiscard]] Roster refreshed(const OpenChannel& channel, const EventHold& ready, Timeout timeout) const;

  void drop_leavers();

  // Throws `Closed` or `PeerLost`, by how the last one left.
  [[noreturn]] void throw_deserted(const OpenChannel& channel) const;

  std::uint64_t joins = 0;
  std::vector<std::shared_ptr<Reader>> readers;
  std::vector<std::uint64_t> seen;  // by place
  bool last_leaver_died = false;
  std::string last_leaver;
};

}  // namespace cuev::detail
