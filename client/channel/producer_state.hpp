#pragma once

#include <boost/circular_buffer.hpp>
#include <span>

#include "client/channel/channel_core.hpp"
#include "client/channel/consumer_set.hpp"
#include "client/channel/end_lock.hpp"
#include "client/channel/ordered_recorder.hpp"
#include "client/channel/owned_event.hpp"
#include "client/channel/self_block.hpp"
#include "client/channel/stream_point.hpp"
#include "client/event/core/wait_report.hpp"
#include "client/event/open_event.hpp"
#include "proto/loans.hpp"

namespace cuev::detail {

// A producer and its slots. The mutex is never held across a wait, so a publish or a destructor never waits
// for another thread's acquire. producer_delivery.cpp has its waits for consumers to come and to receive.
class ProducerState {
 public:
  explicit ProducerState(ChannelUse use);

  [[nodiscard]] const ChannelCore& channel() const { return *channel_; }

  std::uint32_t acquire(StreamOrHost stream, Timeout timeout);
  std::optional<std::uint32_t> try_acquire(StreamOrHost stream);
  void publish(std::uint32_t index, StreamOrHost stream, std::size_t bytes,
               std::span<const std::byte> metadata);
  void drop(std::uint32_t index) noexcept;
  void warn_of_dropped_slot() noexcept;

  // Whether no slot can be acquired until this producer's thread publishes or drops one.
  [[nodiscard]] bool is_blocked_by_itself();
  [[noreturn]] void throw_blocked_by_itself() const;
  [[nodiscard]] SelfBlock& self_block() { return self_block_; }

  void wait_for_consumers(std::size_t count, Timeout timeout);
  void wait_for_delivery(Timeout timeout);
  void close(bool finished, std::string_view cause = {}) noexcept;

  // As `Condition::dependency`, for an acquire. It asks neither the daemon nor the driver: where they
  // would have to be asked, the answer is none.
  std::optional<WaitDependency> dependency(bool on_host, bool may_wait);
  [[nodiscard]] OpenEvent& ready() const { return *ready_; }

 private:
  using Lock = std::unique_lock<EndLock>;

  struct Entry {
    std::uint64_t ticket = 0;  // of the last message in this slot
    RememberedStream acquired_on;
    StreamPointPtr point;  // after the writes of a publish that is deferred, or of a dropped turn

    bool is_deferred = false;
    std::size_t bytes = 0;
    std::vector<std::byte> metadata;

    [[nodiscard]] bool is_being_written() const { return point && !point->query(); }
  };

  // What keeps the next slot from being taken.
  struct Obstacle {
    const char* reason = nullptr;
    WaitDependency dependency = {};
  };

  std::shared_ptr<OpenEvent> join();
  Lock lock_up_to_date(Timeout timeout);
  void note_departures();
  [[nodiscard]] bool has_closed(const KnownConsumer& consumer) const {
    return (closed_consumers_ & proto::bit_of(consumer.index)) != 0;
  }
  [[nodiscard]] std::size_t count_consumers() const;
  [[nodiscard]] bool have_all_left() const { return consumers_.joins != 0 && count_consumers() == 0; }
  [[noreturn]] void throw_none_left() const;
  [[nodiscard]] bool awaits_early_consumers();
  void look_for_a_gap();
  [[nodiscard]] Obstacle find_undelivered();
  [[nodiscard]] bool may_read(const KnownConsumer& consumer, std::uint64_t message) const;
  void pass_over_closed_consumers();
  bool give_up_messages_to(std::uint64_t message);
  void note_slot_gone();
  void require_open() const;
  std::optional<std::uint32_t> take(StreamOrHost stream, Timeout timeout, Obstacle& obstacle);
  Obstacle find_obstacle(bool on_host);
  Obstacle put_an_unread_slot_first();
  [[nodiscard]] bool are_consumers_stale() const {
    return consumers_.joins != channel_->ring().header().joins;
  }
  [[nodiscard]] Obstacle own_obstacle(const char* reason) const;
  void order_after_last_use(const Entry& entry, Stream stream);
  void prefetch_a_later_slot() const;
  template <class Point>
  void send_first(const Point& point, std::size_t bytes, std::span<const std::byte> metadata);
  void send_deferred() noexcept;

  ChannelUse use_;
  const ChannelCore* channel_ = use_.channel.get();
  std::uint32_t early_openers_ = 0;  // 0 once none is waited for
  support::Clock::time_point joined_at_ = support::Clock::now();
  OwnedEvent ready_;
  std::optional<proto::Loans> loans_;  // in `latest` mode

  EndLock mutex_;
  OrderedRecorder recorder_;
  ConsumerSet consumers_;
  std::vector<Entry> entries_;
  boost::circular_buffer<std::uint32_t> free_;  // dropped ones, then the oldest message first
  boost::circular_buffer<std::uint32_t> acquired_;
  support::Clock::time_point seen_writing_;  // when the driver last said that of a dropped slot
  std::uint64_t sent_ = 0;
  std::uint64_t known_complete_ = 0;
  std::uint64_t oldest_intact_ = 1;
  std::uint64_t closed_consumers_ = 0;
  std::uint64_t gapless_until_ = 1;
  std::string gap_;  // that `wait_for_delivery` has yet to report
  std::size_t held_ = 0;
  std::atomic<bool> has_warned_{false};
  SelfBlock self_block_;
};

}  // namespace cuev::detail
