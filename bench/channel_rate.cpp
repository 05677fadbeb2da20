#include "bench/channel_rate.hpp"

#include <sys/socket.h>

#include <array>
#include <cstring>

#include "support/system_error.hpp"
#include "support/unique_fd.hpp"

namespace cuev::bench {
namespace {

using Payload = std::array<std::uint64_t, 8>;

constexpr int kBlock = 10'000;
constexpr std::size_t kSlots = 256;

// Times blocks of messages where they arrive, and checks each one.
template <class Send, class Receive>
Stats time_stream(Send send, Receive receive) {
  const int blocks = samples(100);
  support::ChildProcess sender([&] {
    send(static_cast<std::uint64_t>(blocks + 1) * kBlock);
    return 0;
  });
  std::uint64_t expected = 0;
  const auto take = [&] {
    if (receive().back() != expected++) throw Error("a message arrived out of order");
  };
  nanoseconds_per_call(kBlock, take);
  std::vector<double> times(static_cast<std::size_t>(blocks));
  for (double& time : times) time = nanoseconds_per_call(kBlock, take);
  require_success(sender);
  return summarise(std::move(times));
}

Stats time_channel() {
  const PrivateDaemon daemon;
  const auto channel =
      daemon.connect().create_channel({}, sizeof(Payload), host, {.slots = kSlots, .metadata_bytes = 0});
  const auto consumer = channel.consumer();
  return time_stream(
      [&](std::uint64_t count) {
        const auto producer = channel.producer();
        for (Payload payload{}; payload.back() < count; ++payload.back()) {
          Slot slot = producer.acquire(host);
          std::memcpy(slot.data(), &payload, sizeof payload);
          slot.publish(host, sizeof payload);
        }
      },
      [&] { return *static_cast<const Payload*>(consumer.receive(host).data()); });
}

// The reader takes as many messages as a call gives, which on a stream socket is all that have come.
Stats time_socket(int type) {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, type, 0, ends.data()) != 0) support::throw_errno("create a socket pair");
  const support::UniqueFd writer(ends[0]);
  const support::UniqueFd reader(ends[1]);
  std::array<Payload, kSlots> arrived{};
  std::size_t next = 0;
  std::size_t count = 0;
  return time_stream(
      [&](std::uint64_t total) {
        for (Payload payload{}; payload.back() < total; ++payload.back()) {
          if (::write(writer.get(), &payload, sizeof payload) < 0) support::throw_errno("write to a socket");
        }
      },
      [&] {
        if (next == count) {
          const ssize_t bytes = ::read(reader.get(), &arrived, sizeof arrived);
          if (bytes <= 0) support::throw_errno("read from a socket");
          count = static_cast<std::size_t>(bytes) / sizeof(Payload);
          next = 0;
        }
        return arrived.at(next++);
      });
}

}  // namespace

Comparison measure_channel_rate() {
  Comparison result{in_fresh_process(time_channel), time_socket(SOCK_STREAM)};
  for (const int type : {SOCK_DGRAM, SOCK_SEQPACKET}) {
    if (const Stats other = time_socket(type); other.p50 < result.baseline.p50) result.baseline = other;
  }
  return result;
}

}  // namespace cuev::bench
