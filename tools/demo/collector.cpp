#include "tools/demo/collector.hpp"

#include <boost/crc.hpp>
#include <cstring>

namespace cuev::demo {

using support::Clock;

Collector::Collector(const Client& client, const Settings& settings, const std::vector<Channel>& routes)
    : route_count_(routes.size()), set_up_(std::ssize(routes)), timed_(std::ssize(routes)) {
  for (const Channel& route : routes) {
    // A stream blocked on an ipc event stays stuck when the recorder dies, and so may its thread.
    subscriptions_.push_back(
        route.on_broken([this](const PeerLost& error) { fail(std::make_exception_ptr(error)); }));
    threads_.emplace_back([this, &client, &settings, &route] {
      try {
        consume(client, settings, route);
      } catch (const std::exception&) {
        fail(std::current_exception());
      }
    });
  }
}

Progress Collector::wait(std::chrono::milliseconds most) {
  std::unique_lock lock(mutex_);
  ended_.wait_for(lock, most, [&] { return progress_.failure || progress_.routes_finished == route_count_; });
  return progress_;
}

void Collector::fail(const std::exception_ptr& failure) {
  const std::lock_guard lock(mutex_);
  if (!progress_.failure) progress_.failure = failure;
  ended_.notify_all();
}

void Collector::consume(const Client& client, const Settings& settings, const Channel& route) {
  const Mover mover(client, settings);
  const auto consumer = route.consumer();
  std::deque<Message> held;
  while (held.size() < kSlots) held.push_back(consumer.receive(host));
  set_up_.arrive_and_wait();
  time_hand_offs(mover, consumer, held);
  timed_.arrive_and_wait();
  held.clear();  // which lets the producer start
  try {
    receive_files(mover, route, consumer);
  } catch (const EndOfStream&) {
    const std::lock_guard lock(mutex_);
    ++progress_.routes_finished;
    ended_.notify_all();
  }
}

// One route at a time, on an otherwise idle GPU. With every slot held, each release brings one message.
void Collector::time_hand_offs(const Mover& mover, const Consumer& consumer, std::deque<Message>& held) {
  const std::lock_guard alone(timing_);
  std::vector<std::chrono::nanoseconds> round_trips;
  for (std::uint64_t piece = kSlots; piece < kEmptyPieces; ++piece) {
    const auto start = Clock::now();
    held.front().release(mover.stream());
    held.pop_front();
    held.push_back(consumer.receive(host));
    round_trips.push_back(Clock::now() - start);
  }
  const std::lock_guard lock(mutex_);
  progress_.round_trips.insert(progress_.round_trips.end(), round_trips.begin(), round_trips.end());
  progress_.started = Clock::now();
}

void Collector::receive_files(const Mover& mover, const Channel& route, const Consumer& consumer) {
  boost::crc_32_type crc;
  std::uint64_t file_bytes = 0;
  for (;;) {
    Message message = consumer.receive(mover.stream());
    Label label{};
    std::memcpy(&label, message.metadata().data(), sizeof label);
    const std::size_t bytes = message.size();
    if (bytes > 0) mover.download(mover.staging(0), message.data(), bytes);
    message.release(mover.stream());

    // A dead producer releases a stream blocked on a counter, so only the ticket says that the data is good.
    route.synchronize(message.ticket());
    mover.finish();
    crc.process_bytes(mover.staging(0), bytes);
    file_bytes += bytes;

    const std::lock_guard lock(mutex_);
    progress_.bytes += bytes;
    if (label.content == Label::Content::last_piece) {
      progress_.files[label.file] = {crc.checksum(), std::exchange(file_bytes, 0), label.error};
      crc.reset();
    }
  }
}

}  // namespace cuev::demo
