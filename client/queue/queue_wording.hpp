#pragma once

#include "client/event/core/event_wording.hpp"
#include "proto/messages.hpp"

namespace cuev::detail {

// Words the waits and errors of a queue's events as those of items, producers and consumers.
class QueueWording final : public EventWording {
 public:
  // `queue` is such as `queue "jobs"`.
  QueueWording(std::string queue, proto::QueueDetails events) : queue_(std::move(queue)), events_(events) {}

  [[nodiscard]] std::string described_wait() const override { return {}; }
  [[nodiscard]] std::string explain_wait(const EventCore& event, WaitTarget target) const override;
  [[nodiscard]] EventEnded peer_lost(const EventCore& event, std::uint64_t ticket,
                                     proto::Health health) const override;

 private:
  std::string queue_;
  proto::QueueDetails events_;
};

}  // namespace cuev::detail
