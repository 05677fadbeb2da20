#pragma once

#include <condition_variable>
#include <deque>
#include <latch>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "support/deadline.hpp"
#include "tools/demo/route.hpp"

namespace cuev::demo {

struct Arrival {
  std::uint32_t crc = 0;
  std::uint64_t bytes = 0;
  int error = 0;
};

struct Progress {
  std::map<std::size_t, Arrival> files;  // by index, once whole
  std::uint64_t bytes = 0;
  std::vector<std::chrono::nanoseconds> round_trips;
  support::Clock::time_point started;
  std::size_t routes_finished = 0;
  std::exception_ptr failure;
};

// Empties every route, each on a thread and a stream of its own. After a failure a stream may be stuck for
// good, so the process must then end without destroying this.
class Collector {
 public:
  Collector(const Client& client, const Settings& settings, const std::vector<Channel>& routes);

  // Waits up to `most` for the end or a failure, and returns how things stand.
  Progress wait(std::chrono::milliseconds most);
  void fail(const std::exception_ptr& failure);

 private:
  void consume(const Client& client, const Settings& settings, const Channel& route);
  void time_hand_offs(const Mover& mover, const Consumer& consumer, std::deque<Message>& held);
  void receive_files(const Mover& mover, const Channel& route, const Consumer& consumer);

  std::size_t route_count_;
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
