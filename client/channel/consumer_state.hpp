#pragma once

#include <cuev/channel.hpp>

#include "client/channel/channel_hold.hpp"
#include "client/channel/lending.hpp"
#include "client/channel/recorder.hpp"
#include "client/spin_lock.hpp"
#include "client/wait_note.hpp"

namespace cuev::detail {

// A consumer and its messages. It leaves the channel once it is closed and they are all released.
// The mutex is never held across a wait. consumer_latest.cpp has what only `latest` mode does.
class ConsumerState : public std::enable_shared_from_this<ConsumerState> {
 public:
  explicit ConsumerState(std::shared_ptr<const OpenChannel> channel);

  [[nodiscard]] const OpenChannel& channel() const { return *channel_; }

  Message receive(StreamOrHost stream, Timeout timeout);
  std::optional<Message> try_receive(StreamOrHost stream);
  void release(const Message& message, StreamOrHost stream);
  void release_where_received(const Message& message) noexcept;
  void close() noexcept;

  // As `Condition::need`, for a receive.
  std::optional<Need> need(bool on_host, bool may_wait);
  [[nodiscard]] EventHold& ready() const { return *ready_; }

 private:
  struct Entry {
    RememberedStream received_on;
    bool put_off = false;
    Mark mark;
  };

  std::shared_ptr<EventHold> join();
  Entry& entry_of(std::uint64_t ticket) { return entries_[ticket % entries_.size()]; }
  Entry& entry_of(const Message& message) {
    return borrower_ ? entries_[message.index_] : entry_of(message.ticket_.value());
  }
  void require_usable() const;
  [[noreturn]] void throw_damaged(std::uint64_t ticket) const;
  Message hand_out(StreamOrHost stream, std::uint64_t label_index);
  bool has_come(StreamOrHost stream);
  std::optional<Message> take(StreamOrHost stream, std::uint64_t& wanted);
  void prefetch_later_messages() const;
  void release_locked(const Message& message, StreamOrHost stream);
  void let_go_of(const Message& message, std::unique_lock<SpinLock>& lock) noexcept;
  void leave_if_finished() noexcept;

  std::optional<Message> take_newest(StreamOrHost stream, Timeout timeout, Need& need);
  Message receive_newest(StreamOrHost stream, Timeout timeout);
  std::optional<Message> try_receive_newest(StreamOrHost stream);
  std::optional<Need> need_for_newest();

  std::shared_ptr<const OpenChannel> channel_;
  OwnedEvent ready_;
  std::uint64_t next_ = 0;
  std::unique_ptr<Borrower> borrower_;  // in `latest` mode
  OwnedEvent done_;

  SpinLock mutex_;
  Recorder recorder_;
  std::vector<Entry> entries_;
  std::uint64_t released_ = next_ - 1;
  std::uint64_t known_complete_ = 0;
  std::size_t held_ = 0;
};

}  // namespace cuev::detail
