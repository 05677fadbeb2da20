#include "tools/demo/collector.hpp"

#include <boost/crc.hpp>
#include <cstring>

namespace cuev::demo {

using support::Clock;

Collector::Collector(const Client& client, const Settings& settings, const std::vector<Channel>& channels)
    : channel_count_(channels.size()), set_up_(std::ssize(channels)), timed_(std::ssize(channels)) {
  for (const Channel& channel : channels) {
    // A stream blocked on an ipc event stays stuck when the recorder dies, and so may its thread.
    subscriptions_.push_back(
        channel.on_broken([this](const PeerLost& error) { fail(std::make_exception_ptr(error)); }));
    threads_.emplace_back([this, &client, &settings, &channel] {
      try {
        consume(client, settings, channel);
      } catch (const std::exception&) {
        fail(std::current_exception());
      }
    });
  }
}

Progress Collector::wait(std::chrono::milliseconds most) {
  std::unique_lock lock(mutex_);
  ended_.wait_for(lock, most,
                  [&] { return progress_.failure || progress_.channels_finished == channel_count_; });
  return progress_;
}

void Collector::fail(const std::exception_ptr& failure) {
  const std::lock_guard lock(mutex_);
  if (!progress_.failure) progress_.failure = failure;
  ended_.notify_all();
}

void Collector::consume(const Client& client, const Settings& settings, const Channel& channel) {
  const Copier copier(client, settings);
  const auto consumer = channel.consumer();
  std::deque<Message> held;
  while (held.size() < kSlots) held.push_back(consumer.receive(host));
  set_up_.arrive_and_wait();
  time_hand_offs(copier, consumer, held);
  timed_.arrive_and_wait();
  held.clear();  // which lets the producer start
  try {
    receive_files(copier, channel, consumer);
  } catch (const EndOfStream&) {
    const std::lock_guard lock(mutex_);
    ++progress_.channels_finished;
    ended_.notify_all();
  }
}

// One channel at a time, on an otherwise idle GPU. With every slot held, each release brings one message.
void Collector::time_hand_offs(const Copier& copier, const Consumer& consumer, std::deque<Message>& held) {
  const std::lock_guard alone(timing_);
  std::vector<std::chrono::nanoseconds> round_trips;
  for (std::uint64_t piece = kSlots; piece < kEmptyPieces; ++piece) {
    const auto start = Clock::now();
    held.front().release(copier.stream());
    held.pop_front();
    held.push_back(consumer.receive(host));
    round_trips.push_back(Clock::now() - start);
  }
  const std::lock_guard lock(mutex_);
  progress_.round_trips.insert(progress_.round_trips.end(), round_trips.begin(), round_trips.end());
  progress_.started = Clock::now();
}

void Collector::receive_files(const Copier& copier, const Channel& channel, const Consumer& consumer) {
  boost::crc_32_type crc;
  std::uint64_t file_bytes = 0;
  for (;;) {
    Message message = consumer.receive(copier.stream());
    PieceHeader header{};
    std::memcpy(&header, message.metadata().data(), sizeof header);
    const std::size_t bytes = message.size();
    if (bytes > 0) copier.download(copier.staging(0), message.data(), bytes);
    message.release(copier.stream());

    // A dead producer releases a stream blocked on a counter, so only the ticket says that the data is good.
    channel.synchronize(message.ticket());
    copier.finish();
    crc.process_bytes(copier.staging(0), bytes);
    file_bytes += bytes;

    const std::lock_guard lock(mutex_);
    progress_.bytes += bytes;
    if (header.content == PieceHeader::Content::last_piece) {
      progress_.files[header.file] = {crc.checksum(), std::exchange(file_bytes, 0), header.error};
      crc.reset();
    }
  }
}

}  // namespace cuev::demo
