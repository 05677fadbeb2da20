#pragma once

#include <cuev/channel.hpp>

#include "client/channel/channel_hold.hpp"
#include "client/channel/recorder.hpp"
#include "client/spin_lock.hpp"
#include "client/wait_note.hpp"

namespace cuev::detail {

// A consumer and its messages. It leaves the channel once it is closed and they are all released.
// The mutex is never held across a wait.
class ConsumerState : public std::enable_shared_from_this<ConsumerState> {
 public:
  explicit ConsumerState(std::shared_ptr<const OpenChannel> channel);

  [[nodiscard]] const OpenChannel& channel() const { return *channel_; }

  Message receive(StreamOrHost stream, Timeout timeout);
  std::optional<Message> try_receive(StreamOrHost stream);
  void release(std::uint64_t ticket, StreamOrHost stream);
  void release_where_received(std::uint64_t ticket) noexcept;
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
  bool has_come(StreamOrHost stream);
  std::optional<Message> take(StreamOrHost stream, std::uint64_t& wanted);
  void prefetch_later_messages() const;
  void release_locked(std::uint64_t ticket, StreamOrHost stream);
  void leave_if_finished() noexcept;

  std::shared_ptr<const OpenChannel> channel_;
  OwnedEvent ready_;
  std::uint64_t next_ = 0;
  OwnedEvent done_;

  SpinLock mutex_;
  Recorder recorder_;
  std::vector<Entry> entries_;
  std::uint64_t released_ = next_ - 1;
  std::uint64_t known_complete_ = 0;
  std::size_t held_ = 0;
};

}  // namespace cuev::detail
