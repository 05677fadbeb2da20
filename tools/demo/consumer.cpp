#include "tools/demo/consumer.hpp"

#include <boost/crc.hpp>

namespace cuev::demo {

using support::Clock;

Consumer::Consumer(const Client& client, const Settings& settings, const std::vector<Route>& routes)
    : route_count_(routes.size()), set_up_(std::ssize(routes)), timed_(std::ssize(routes)) {
  for (const Route& route : routes) {
    // A stream blocked on an ipc event stays stuck when the recorder dies, and so may its thread.
    subscriptions_.push_back(
        route.ready.on_broken([this](const PeerLost& error) { fail(std::make_exception_ptr(error)); }));
    threads_.emplace_back([this, &client, &settings, &route] {
      try {
        consume(client, settings, route);
      } catch (const std::exception&) {
        fail(std::current_exception());
      }
    });
  }
}

Progress Consumer::wait(std::chrono::milliseconds most) {
  std::unique_lock lock(mutex_);
  ended_.wait_for(lock, most, [&] { return progress_.failure || progress_.routes_finished == route_count_; });
  return progress_;
}

void Consumer::fail(const std::exception_ptr& failure) {
  const std::lock_guard lock(mutex_);
  if (!progress_.failure) progress_.failure = failure;
  ended_.notify_all();
}

void Consumer::consume(const Client& client, const Settings& settings, const Route& route) {
  const Mover mover(client, settings);
  route.ready.synchronize(Ticket{1});
  set_up_.arrive_and_wait();
  time_hand_offs(mover, route);
  timed_.arrive_and_wait();
  mover.record(route.free);  // the last empty piece, which lets the producer start
  receive_files(mover, route);

  const std::lock_guard lock(mutex_);
  ++progress_.routes_finished;
  ended_.notify_all();
}

// One route at a time, on an otherwise idle GPU.
void Consumer::time_hand_offs(const Mover& mover, const Route& route) {
  const std::lock_guard alone(timing_);
  std::vector<std::chrono::nanoseconds> round_trips;
  for (std::uint64_t piece = 1; piece < kEmptyPieces; ++piece) {
    const auto start = Clock::now();
    mover.record(route.free);
    route.ready.synchronize(Ticket{piece + 1});
    round_trips.push_back(Clock::now() - start);
  }
  const std::lock_guard lock(mutex_);
  progress_.round_trips.insert(progress_.round_trips.end(), round_trips.begin(), round_trips.end());
  progress_.started = Clock::now();
}

void Consumer::receive_files(const Mover& mover, const Route& route) {
  boost::crc_32_type crc;
  std::uint64_t file_bytes = 0;
  for (std::uint64_t piece = kEmptyPieces + 1;; ++piece) {
    mover.block(route.ready, Ticket{piece});
    const Label label = route.label(piece);
    if (label.bytes > 0) mover.download(mover.staging(piece), route.slot(piece), label.bytes);
    mover.record(route.free);

    // A dead producer releases a stream blocked on a counter, so only the ticket says that the data is good.
    route.ready.synchronize(Ticket{piece});
    route.free.synchronize(Ticket{piece});
    if (label.content == Label::Content::no_more_files) return;
    crc.process_bytes(mover.staging(piece), label.bytes);
    file_bytes += label.bytes;

    const std::lock_guard lock(mutex_);
    progress_.bytes += label.bytes;
    if (label.content == Label::Content::last_piece) {
      progress_.files[label.file] = {crc.checksum(), std::exchange(file_bytes, 0), label.error};
      crc.reset();
    }
  }
}

}  // namespace cuev::demo
