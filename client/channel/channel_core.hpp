#pragma once

#include <cuev/shared_buffer.hpp>

#include "client/channel/channel_wording.hpp"
#include "client/connection/open_object.hpp"
#include "client/event/open_event.hpp"
#include "client/process/fork.hpp"
#include "proto/ring.hpp"

namespace cuev::detail {

// What a channel's objects in this process share, closed or not.
class ChannelCore {
 public:
  // How many messages ahead each end fetches cache lines. For small ones, moving those is most of the cost.
  static constexpr std::size_t kPrefetchDistance = 2;

  ChannelCore(const OpenResult& opened, const std::shared_ptr<const SharedBuffer>& buffer);

  // Ends the daemon's opening.
  void leave() const noexcept;

  [[nodiscard]] const proto::Ring& ring() const { return ring_; }
  [[nodiscard]] std::size_t offset_of(std::uint32_t slot) const { return slot * stride_; }

  // These two need somebody to have a `ChannelUse` with the memory.
  [[nodiscard]] std::shared_ptr<const SharedBuffer> buffer() const { return shared_buffer_.lock(); }
  [[nodiscard]] void* data_of(std::uint32_t slot) const {
    return static_cast<std::byte*>(buffer_->data()) + offset_of(slot);
  }

  // Null for slots on a GPU.
  [[nodiscard]] const void* host_data_of(std::uint32_t slot) const {
    return host_memory_ != nullptr ? host_memory_ + offset_of(slot) : nullptr;
  }

  // A consumer's event, for the producer to wait on. On counters this works without the daemon too.
  [[nodiscard]] std::shared_ptr<OpenEvent> open_done(std::uint64_t id, const OpenEvent& ready,
                                                     Timeout timeout) const;
  [[nodiscard]] std::shared_ptr<OpenEvent> open_ready() const {
    return OpenEvent::open(connection_, ready_id_, Timeout{}, wording_);
  }
  [[nodiscard]] const std::shared_ptr<ChannelWording>& wording() const { return wording_; }
  void describe_as(std::string_view role, std::string_view awaited) const;

  // Whether this process waited for the name, so that the producer keeps the first messages for it.
  [[nodiscard]] bool is_early() const { return is_early_; }
  void stop_being_early() const;

  [[nodiscard]] const Connection& connection() const { return connection_; }
  [[nodiscard]] Response<proto::JoinedAsProducer> join_as_producer() const;
  [[nodiscard]] Response<proto::JoinedAsConsumer> join_as_consumer() const;

  // Such as `channel "batches"`.
  [[nodiscard]] std::string describe() const { return wording_->describe(); }

  // Whether this is a forked child's copy, whose locks and openings are the parent's.
  [[nodiscard]] bool inherited() const { return generation_.is_inherited(); }
  void require_ours(const char* role) const {
    if (inherited()) throw_inherited(role);
  }

  // Says why a message that has not completed never will.
  [[noreturn]] void throw_ended(const OpenEvent& ready, std::uint64_t ticket, proto::Health health) const;
  [[noreturn]] void throw_daemon_lost(const char* missing) const;

  // As `Channel::synchronize`.
  void synchronize(OpenEvent& ready, std::uint64_t ticket, Timeout timeout) const;

 private:
  [[nodiscard]] proto::ChannelId channel_id() const { return {connection_.session->table_id(), object_}; }
  template <class Join>
  Response<typename Join::Answer> join(const Join& request, const char* role) const;
  [[noreturn]] void throw_inherited(const char* role) const;

  Connection connection_;
  std::uint64_t opening_;
  std::uint64_t object_;
  std::string name_;
  std::uint64_t ready_id_;
  proto::Ring ring_;
  std::size_t stride_;
  std::weak_ptr<const SharedBuffer> shared_buffer_;
  const SharedBuffer* buffer_;
  const std::byte* host_memory_;  // only for prefetching
  std::shared_ptr<ChannelWording> wording_ = std::make_shared<ChannelWording>(name_, ready_id_);
  mutable std::atomic<bool> is_early_;
  mutable std::atomic<bool> has_seen_end_{false};
  mutable std::atomic<bool> is_described_{false};
  ForkGeneration generation_;
};

// What a channel or one of its ends keeps, and gives up when it closes.
struct ChannelUse {
  std::shared_ptr<const ChannelCore> channel;
  std::shared_ptr<const void> name;            // the daemon's opening, which ends with the last share
  std::shared_ptr<const SharedBuffer> memory;  // an end keeps it for its slots or messages
};

}  // namespace cuev::detail
