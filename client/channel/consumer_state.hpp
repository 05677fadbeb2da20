#pragma once

#include <cuev/channel.hpp>
#include <set>

#include "client/channel/channel_core.hpp"
#include "client/channel/end_lock.hpp"
#include "client/channel/latest_slots.hpp"
#include "client/channel/ordered_recorder.hpp"
#include "client/channel/owned_event.hpp"
#include "client/channel/self_block.hpp"
#include "client/channel/stream_point.hpp"
#include "client/event/core/wait_report.hpp"
#include "client/event/open_event.hpp"
#include "client/wait/backoff.hpp"

namespace cuev::detail {

// A consumer and its messages. It leaves the channel once it is closed and they are all released.
// The mutex is never held across a wait. consumer_latest.cpp has what only `latest` mode does.
class ConsumerState : public std::enable_shared_from_this<ConsumerState> {
 public:
  explicit ConsumerState(ChannelUse use);

  [[nodiscard]] const ChannelCore& channel() const { return *channel_; }

  Message receive(StreamOrHost stream, Timeout timeout);
  std::optional<Message> try_receive(StreamOrHost stream);
  void release(const Message& message, StreamOrHost stream);
  void release_where_received(const Message& message) noexcept;
  // Undoes a receive whose caller never saw the message. False if it is too late, and it must be released.
  bool put_back(const Message& message);
  void close() noexcept;

  // Whether the next message cannot be published until this consumer's thread releases one.
  [[nodiscard]] bool is_blocked_by_itself();
  [[noreturn]] void throw_blocked_by_itself() const;
  [[nodiscard]] std::size_t held() {
    const std::lock_guard lock(mutex_);
    return held_;
  }
  [[nodiscard]] SelfBlock& self_block() { return self_block_; }

  // As `Condition::dependency`, for a receive.
  std::optional<WaitDependency> dependency(bool on_host, bool may_wait);
  [[nodiscard]] OpenEvent& ready() const { return *ready_; }

 private:
  struct Entry {
    RememberedStream received_on;
    bool is_deferred = false;
    StreamPointPtr point;
    std::vector<std::byte>
        metadata;  // a copy, since the producer reuses the message headers of a closed consumer
  };

  std::shared_ptr<OpenEvent> join();
  Entry& entry_of(std::uint64_t ticket) { return entries_[ticket % entries_.size()]; }
  Entry& entry_of(const Message& message) {
    return claimer_ ? entries_[message.index_] : entry_of(message.ticket_.value());
  }
  void require_usable() const;
  [[noreturn]] void throw_damaged(std::uint64_t ticket) const;
  [[nodiscard]] std::uint64_t next_wanted() const { return put_back_.empty() ? next_ : *put_back_.begin(); }
  [[nodiscard]] bool holds_every_slot() const {
    return !claimer_ && put_back_.empty() && next_ - 1 - released_ >= entries_.size();
  }
  void advance_to(std::uint64_t next) {
    next_ = next;
    channel_->ring().cursor(consumer_index_).received.store(next - 1, std::memory_order_release);
  }
  Message hand_out(StreamOrHost stream, std::uint64_t ticket, std::uint64_t header_index);
  bool has_come(StreamOrHost stream, std::uint64_t ticket);
  [[noreturn]] void throw_timeout(std::uint64_t wanted, bool is_full, const Backoff& backoff) const;
  std::optional<Message> take(StreamOrHost stream, std::uint64_t& wanted, bool& is_full);
  void prefetch_later_messages() const;
  void release_locked(const Message& message, StreamOrHost stream);
  void let_go_of(const Message& message, std::unique_lock<EndLock>& lock) noexcept;
  void note_releases_out_of_turn() noexcept;
  void leave_if_finished() noexcept;

  std::optional<Message> take_newest(StreamOrHost stream, Timeout timeout, WaitDependency& dependency);
  Message receive_newest(StreamOrHost stream, Timeout timeout);
  std::optional<Message> try_receive_newest(StreamOrHost stream);
  std::optional<WaitDependency> dependency_for_newest();

  ChannelUse use_;
  const ChannelCore* channel_ = use_.channel.get();
  OwnedEvent ready_;
  std::uint32_t consumer_index_ = 0;
  std::uint64_t next_ = 0;
  std::unique_ptr<SlotClaimer> claimer_;  // in `latest` mode
  OwnedEvent done_;

  EndLock mutex_;
  OrderedRecorder recorder_;
  std::vector<Entry> entries_;
  std::uint64_t released_ = next_ - 1;
  std::uint64_t known_complete_ = 0;
  std::size_t held_ = 0;
  std::set<std::uint64_t> put_back_;  // behind messages that other threads have received since
  std::atomic<bool> has_put_back_{false};
  SelfBlock self_block_;
};

}  // namespace cuev::detail
