#pragma once

#include <vector>

#include "client/channel/channel_hold.hpp"
#include "client/channel/end_lock.hpp"

namespace cuev::detail {

// A consumer, as the others see it.
struct Reader {
  Reader(std::shared_ptr<EventHold> event, std::uint32_t its_index, std::uint64_t first_ticket)
      : done(std::move(event)), index(its_index), first(first_ticket), finished(first_ticket - 1) {}

  [[nodiscard]] std::uint64_t done_ticket(std::uint64_t message) const { return message - first + 1; }

  OwnedEvent done;
  std::uint32_t index;
  std::uint64_t first;
  std::uint64_t finished;  // it is known to need no message up to this one
};

// The consumers that the producer knows of, or in `latest` mode, that a consumer does.
struct Roster {
  // Opens the events of the newcomers. That asks the daemon, so the lock is let go meanwhile.
  void catch_up(std::unique_lock<EndLock>& lock, const OpenChannel& channel, const EventHold& ready,
                Timeout timeout);

  void drop_leavers();

  // Also ends other threads' waits for them.
  void close() noexcept;

  // Throws `Closed` or `PeerLost`, by how the last one left.
  [[noreturn]] void throw_deserted(const OpenChannel& channel) const;

  std::uint64_t joins = 0;
  std::vector<std::shared_ptr<Reader>> readers;
  std::vector<std::uint64_t> seen;  // by consumer index
  bool last_leaver_died = false;
  std::string last_leaver;

 private:
  [[nodiscard]] Roster refreshed(const OpenChannel& channel, const EventHold& ready, Timeout timeout) const;
};

}  // namespace cuev::detail
