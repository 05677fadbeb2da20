#pragma once

#include <vector>

#include "client/channel/channel_core.hpp"
#include "client/channel/end_lock.hpp"
#include "client/channel/owned_event.hpp"
#include "client/event/open_event.hpp"

namespace cuev::detail {

// A consumer, as the others see it.
struct KnownConsumer {
  KnownConsumer(std::shared_ptr<OpenEvent> event, std::uint32_t its_index, std::uint64_t first_ticket)
      : done(std::move(event)), index(its_index), first(first_ticket), finished(first_ticket - 1) {}

  [[nodiscard]] std::uint64_t done_ticket(std::uint64_t message) const { return message - first + 1; }

  OwnedEvent done;
  std::uint32_t index;
  std::uint64_t first;
  std::uint64_t finished;  // it is known to need no message up to this one
};

// The consumers that the producer knows of, or in `latest` mode, that a consumer does.
struct ConsumerSet {
  // Opens the events of the newcomers. That asks the daemon, so the lock is let go meanwhile.
  void refresh(std::unique_lock<EndLock>& lock, const ChannelCore& channel, const OpenEvent& ready,
               Timeout timeout);

  void drop_departed();

  // Also ends other threads' waits for them.
  void close() noexcept;

  // Throws `Closed` or `PeerLost`, by how the last one left.
  [[noreturn]] void throw_none_left(const ChannelCore& channel) const;

  std::uint64_t joins = 0;
  std::vector<std::shared_ptr<KnownConsumer>> members;
  std::vector<std::uint64_t> seen;  // by consumer index
  bool last_departed_died = false;
  std::string last_departed;

 private:
  [[nodiscard]] ConsumerSet refreshed(const ChannelCore& channel, const OpenEvent& ready,
                                      Timeout timeout) const;
};

}  // namespace cuev::detail
