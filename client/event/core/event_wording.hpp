#pragma once

#include <cstdint>
#include <string>

#include "client/event/core/event_ended.hpp"
#include "proto/table.hpp"

namespace cuev::detail {

class EventCore;

// What a wait is for.
struct WaitTarget {
  std::uint64_t ticket = 0;
  proto::Subject subject = proto::Subject::ticket;

  bool operator==(const WaitTarget&) const = default;
};

// How something that is built on events, such as a channel, words their waits and errors.
class EventWording {
 public:
  // What a library on top of that calls every wait, or nothing.
  [[nodiscard]] virtual std::string described_wait() const = 0;
  // Follows "has waited 60 s for".
  [[nodiscard]] virtual std::string explain_wait(const EventCore& event, WaitTarget target) const = 0;
  [[nodiscard]] virtual EventEnded peer_lost(const EventCore& event, std::uint64_t ticket,
                                             proto::Health health) const = 0;

 protected:
  ~EventWording() = default;
};

}  // namespace cuev::detail
