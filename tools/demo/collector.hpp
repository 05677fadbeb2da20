#pragma once

#include <condition_variable>
#include <deque>
#include <latch>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "support/deadline.hpp"
#include "tools/demo/transfer.hpp"

namespace cuev::demo {

struct ReceivedFile {
  std::uint32_t crc = 0;
  std::uint64_t bytes = 0;
  int error = 0;
};

struct Progress {
  std::map<std::size_t, ReceivedFile> files;  // by index, once whole
  std::uint64_t bytes = 0;
  std::vector<std::chrono::nanoseconds> round_trips;
  support::Clock::time_point started;
  std::size_t channels_finished = 0;
  std::exception_ptr failure;
};

// Empties every channel, each on a thread and a stream of its own. After a failure a stream may be stuck for
// good, so the process must then end without destroying this.
class Collector {
 public:
  Collector(const Client& client, const Settings& settings, const std::vector<Channel>& channels);

  // Waits up to `most` for the end or a failure, and returns how things stand.
  Progress wait(std::chrono::milliseconds most);
  void fail(const std::exception_ptr& failure);

 private:
  void consume(const Client& client, const Settings& settings, const Channel& channel);
  void time_hand_offs(const Copier& copier, const Consumer& consumer, std::deque<Message>& held);
  void receive_files(const Copier& copier, const Channel& channel, const Consumer& consumer);

  std::size_t channel_count_;
  std::mutex mutex_;
  std::condition_variable ended_;
  Progress progress_;
  std::latch set_up_;
  std::mutex timing_;
  std::latch timed_;
  std::vector<Subscription> subscriptions_;
  std::vector<std::jthread> threads_;
};

}  // namespace cuev::demo
