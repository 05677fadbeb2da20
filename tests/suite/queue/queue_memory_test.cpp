// How much memory a queue takes, and when it gives that back.
#include "support/format.hpp"
#include "tests/suite/queue/queue_test.hpp"

namespace cuev::test {
namespace {

using QueueMemoryTest = DaemonTest;

constexpr std::size_t kMebibyte = 1 << 20;

std::size_t shared_buffer_bytes_mapped_by(pid_t pid) {
  std::istringstream maps(read_file(support::format("/proc/{}/maps", pid)));
  std::size_t bytes = 0;
  for (std::string line; std::getline(maps, line);) {
    if (line.find("cuev-buffer") != std::string::npos)
      bytes += std::stoull(line.substr(line.find('-') + 1), nullptr, 16) - std::stoull(line, nullptr, 16);
  }
  return bytes;
}

TEST_F(QueueMemoryTest, MemoryFollowsWhatIsInFlightThoughBothSidesAreIdle) {
  const auto queue = client.create_queue();
  auto producer = fork_process([&] {
    for (std::uint64_t number = 0; number < 40; ++number)
      put_number(queue, number, number % 2 == 0 ? 8 : kMebibyte);
    wait_to_be_killed();
  });
  wait_until("the items", [&] { return queue.size() == 40; });
  EXPECT_THAT(queue.memory_bytes(), testing::AllOf(testing::Gt(20 * kMebibyte), testing::Lt(80 * kMebibyte)));
  for (std::uint64_t number = 0; number < 40; ++number) EXPECT_EQ(get_number(queue), number);
  EXPECT_GT(shared_buffer_bytes_mapped_by(::getpid()), 8 * kMebibyte);
  in_process([] { EXPECT_LT(shared_buffer_bytes_mapped_by(::getpid()), kMebibyte); });

  wait_until("the memory to be given back", [&] {
    return queue.memory_bytes() < kMebibyte && shared_buffer_bytes_mapped_by(::getpid()) < 2 * kMebibyte &&
           shared_buffer_bytes_mapped_by(producer.pid()) < 3 * kMebibyte;
  });
}

TEST_F(QueueMemoryTest, ASteadyFlowReusesOneSegment) {
  const auto queue = client.create_queue();
  put_number(queue, 0, 1000);
  const std::size_t bytes = queue.memory_bytes();
  for (std::uint64_t number = 0; number < 3000; ++number) {
    put_number(queue, number + 1, 1000);
    ASSERT_EQ(get_number(queue), number);
  }
  EXPECT_EQ(queue.memory_bytes(), bytes);
}

TEST_F(QueueMemoryTest, PutWaitsAtTheLimitInBytesButAnyOneItemFits) {
  const auto queue = client.create_queue({}, {.max_bytes = 8 * kMebibyte});
  const auto bytes = numbered_item(1, kMebibyte);
  const std::array item{QueuePart{bytes.data(), bytes.size()}};
  while (queue.try_put(item)) ASSERT_LE(queue.memory_bytes(), 8 * kMebibyte);
  EXPECT_GE(queue.size(), 5);
  EXPECT_THROW(queue.put(item, {}, 1ms), TimeoutError);

  auto producer = fork_process([&] {
    for (const std::uint64_t number : {2U, 3U}) put_number(queue, number, 9 * kMebibyte);
  });
  daemon.await_sleepers(1);
  while (get_number(queue) != 3) {
  }
  producer.expect_success();
}

TEST_F(QueueMemoryTest, AKilledConsumersItemIsTakenBack) {
  const auto queue = client.create_queue();
  put_number(queue, 1, 100'000);
  const std::size_t bytes = queue.memory_bytes();
  auto consumer = fork_process([&] {
    const auto item = queue.get(kLongTimeout);
    wait_to_be_killed();
  });
  wait_until("the claim", [&] { return queue.size() == 0; });
  consumer.kill();
  put_number(queue, 2, 100'000);
  EXPECT_EQ(queue.memory_bytes(), bytes);
}

TEST_F(QueueMemoryTest, AnItemThatAConsumerHoldsDoesNotCountAgainstTheLimit) {
  const auto queue = client.create_queue({}, {.max_bytes = 1});
  put_number(queue, 1, kMebibyte);
  const auto held = queue.get();
  put_number(queue, 2, kMebibyte);
  EXPECT_EQ(get_number(queue), 2);
  EXPECT_EQ(number_in(held), 1);
}

TEST_F(QueueMemoryTest, AnUnnamedQueueGoesWithItsLastHolderThoughItHasItems) {
  const std::size_t descriptors = descriptors_of(daemon.pid());
  in_process([&] { put_number(client.create_queue(), 1, kMebibyte); });
  wait_until("the daemon to let go", [&] { return descriptors_of(daemon.pid()) <= descriptors; });
}

}  // namespace
}  // namespace cuev::test
