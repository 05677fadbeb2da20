// TSan watches nothing in the child of a process with threads, so this test does it all in its own process.
#include <future>

#include "tests/harness/fixtures.hpp"
#include "tests/harness/messages.hpp"

namespace cuev::test {
namespace {

using SimulatedThreadsTest = CudaTest;

TEST_F(SimulatedThreadsTest, ShareEventsAndAChannelWhileTheDaemonDies) {
  constexpr std::uint64_t rounds = 500;
  constexpr std::uint64_t threads = 3;
  const auto event = client.create_counter("event", {.recorder = true});
  const auto channel = client.create_channel({}, 8, host);
  const auto producer = channel.producer();
  const auto consumer = channel.consumer();
  const Signal daemon_gone;

  const auto work = [&] {
    const TestStream stream(0);
    TestStream thread(
        std::nullopt);  // streams write the table at a second address, so TSan sees no order in them
    std::vector<SharedEvent> others;
    while (others.size() < rounds) others.push_back(client.open_event("event"));
    std::uint64_t sum = 0;
    for (std::uint64_t round = 1; round <= rounds; ++round) {
      if (round == rounds / 2) daemon_gone.await();
      stream.block(others.back(), stream.record(round % 2 == 0 ? event : others.back()));
      others.pop_back();
      send(thread, producer, round);
      sum += receive(thread, consumer);
    }
    stream.finish();
    return sum;
  };
  std::vector<std::future<std::uint64_t>> sums;
  while (sums.size() < threads) sums.push_back(std::async(std::launch::async, work));
  event.synchronize(Ticket{threads * (rounds / 2 - 2)}, kLongTimeout);
  daemon.kill();
  daemon_gone.raise();

  std::uint64_t total = 0;
  for (auto& sum : sums) total += sum.get();
  EXPECT_EQ(total, threads * rounds * (rounds + 1) / 2);
  EXPECT_EQ(event.completed(), Ticket{threads * rounds});
}

}  // namespace
}  // namespace cuev::test
