#pragma once

#include <mutex>
#include <string>

#include "client/event/core/event_core.hpp"
#include "client/event/core/event_ended.hpp"
#include "client/event/core/event_wording.hpp"

namespace cuev::detail {

// Words the waits and errors of a channel's events as those of messages, slots and consumers.
class ChannelWording final : public EventWording {
 public:
  ChannelWording(std::string name, std::uint64_t ready_id) : name_(std::move(name)), ready_id_(ready_id) {}

  // Such as `channel "batches"`.
  [[nodiscard]] std::string describe() const;

  // What a library on top of cuev calls its part in the channel, so that its users need not know of the
  // channel. Returns whether that was a change.
  bool set_description(const std::string& role, const std::string& awaited);

  [[nodiscard]] std::string described_wait() const override;
  [[nodiscard]] std::string explain_wait(const EventCore& event, WaitTarget target) const override;
  [[nodiscard]] EventEnded peer_lost(const EventCore& ready, std::uint64_t ticket,
                                     proto::Health health) const override;

 private:
  std::string name_;
  std::uint64_t ready_id_;
  mutable std::mutex mutex_;
  std::string role_;
  std::string awaited_;
};

}  // namespace cuev::detail
