// Which items a queue gives, to whom, and in what order.
#include <thread>

#include "tests/suite/queue/queue_test.hpp"

namespace cuev::test {
namespace {

using QueueDeliveryTest = DaemonTest;

TEST_F(QueueDeliveryTest, PartsArriveAsTheyWerePut) {
  const auto queue = client.create_queue();
  std::string text = "hello";
  const std::array<QueuePart, 3> parts{{{text.data(), 2}, {}, {text.data() + 2, 3}}};
  queue.put(parts);
  queue.put(std::span<const QueuePart>());
  text = "wrong";

  auto item = queue.get();
  ASSERT_EQ(item.parts(), 3);
  EXPECT_EQ(item.part(1).size, 0);
  EXPECT_EQ(item.device(), std::nullopt);
  item.copy(std::array<QueueTarget, 2>{{{0, text.data()}, {2, text.data() + 2}}});
  EXPECT_EQ(text, "hello");
  EXPECT_THAT([&] { static_cast<void>(item.part(3)); }, fails_with<InvalidArgument>("no part 3"));
  item.release(host);
  EXPECT_THROW(static_cast<void>(item.parts()), Closed);
  EXPECT_EQ(queue.get().parts(), 0);
  EXPECT_THROW(queue.put(std::array{QueuePart{nullptr, 1}}), InvalidArgument);
}

TEST_F(QueueDeliveryTest, EachItemOfManyProducersAndThreadsGoesToOneConsumerInOrder) {
  constexpr std::uint64_t senders = 4;
  constexpr std::uint64_t each = 1500;
  const auto queue = client.create_queue({}, {.max_items = 40});
  const Shared<std::array<std::atomic<std::uint8_t>, senders * each>> seen;
  std::vector<Token> tokens{queue.share(), queue.share()};
  std::vector<Child> children;
  for (std::uint64_t index = 0; index < tokens.size(); ++index) {
    children.push_back(fork_process([&] {
      const auto own = client.open_queue(tokens[index]);
      const auto send = [&](std::uint64_t sender) {
        for (std::uint64_t i = 0; i < each; ++i) put_number(own, sender * each + i, 8U << i % 14);
      };
      const std::jthread other(send, 2 * index);
      send(2 * index + 1);
    }));
    children.push_back(fork_process([&] {
      std::array<std::uint64_t, senders> least{};
      while (const auto item = queue.next(kLongTimeout)) {
        const std::uint64_t number = number_in(*item);
        EXPECT_GE(number, std::exchange(least.at(number / each), number + 1));
        EXPECT_LE(queue.size(), 40);
        ++seen->at(number);
      }
    }));
  }
  for (Child& child : children) child.expect_success();
  EXPECT_EQ(std::count(seen->begin(), seen->end(), 1), senders * each);
}

TEST_F(QueueDeliveryTest, AnItemComesAfterThoseWhosePutsHadReturned) {
  const auto queue = client.create_queue();
  put_number(queue, 0);
  for (const std::uint64_t number : {1U, 2U}) in_process([&] { put_number(queue, number); });
  put_number(queue, 3);
  for (std::uint64_t number = 0; number < 4; ++number) EXPECT_EQ(get_number(queue), number);
}

TEST_F(QueueDeliveryTest, PutWaitsAtTheLimitAndAFailedOneLeavesNothing) {
  const auto queue = client.create_queue("full", {.max_items = 2});
  for (const std::uint64_t number : {1U, 2U}) put_number(queue, number);
  EXPECT_FALSE(queue.try_put({}));
  EXPECT_THAT([&] { queue.put(numbered_item(9), 1ms); }, fails_with<TimeoutError>("room in queue \"full\""));
  auto producer = fork_process([&] { put_number(queue, 3); });
  daemon.await_sleepers(1);
  EXPECT_EQ(get_number(queue), 1);
  producer.expect_success();

  const auto rest = queue.get_many(5);
  ASSERT_EQ(rest.size(), 2);
  EXPECT_EQ(number_in(rest[1]), 3);
  EXPECT_TRUE(queue.get_many(5, 1ms).empty());
  EXPECT_FALSE(queue.try_get());
  EXPECT_THAT([&] { static_cast<void>(queue.get(1ms)); },
              fails_with<TimeoutError>("an item of queue \"full\""));
}

TEST_F(QueueDeliveryTest, ANamedQueueLastsAsLongAsItsItemsOrItsHolders) {
  in_process([&] { put_number(client.create_queue("jobs"), 7); });
  in_process([&] {
    const auto queue = client.create_queue("jobs", {.max_items = 3});
    EXPECT_EQ(client.create_queue("jobs").max_items(), 3);
    EXPECT_THAT([&] { static_cast<void>(client.create_queue("jobs", {.max_items = 4})); },
                fails_with<AlreadyExists>("3 items, not 4"));
    EXPECT_THAT([&] { static_cast<void>(client.open_event("jobs")); },
                fails_with<InvalidArgument>("open_queue"));
    EXPECT_EQ(get_number(queue), 7);
  });
  EXPECT_THROW(static_cast<void>(client.open_queue("jobs", 0s)), NotFound);

  in_process([&] { put_number(client.create_queue("jobs"), 8); });
  client.remove("jobs");
  EXPECT_EQ(client.create_queue("jobs").size(), 0);
  const auto other = client.create_counter("other");
  EXPECT_THAT([&] { static_cast<void>(client.create_queue("other")); },
              fails_with<AlreadyExists>("a counter"));
}

TEST_F(QueueDeliveryTest, WaitAnyWakesForAnItemAndForRoom) {
  const auto quiet = client.create_queue();
  const auto queue = client.create_queue({}, {.max_items = 1});
  auto consumer = fork_process([&] { EXPECT_EQ(wait_any({quiet, queue}, kLongTimeout), 1); });
  daemon.await_sleepers(2);
  put_number(queue, 1);
  consumer.expect_success();

  const Signal has_room;
  const auto subscription = Waitable(queue, QueueCall::put).on_ready([&] { has_room.raise(); });
  EXPECT_FALSE(has_room.raised());
  in_process([&] { EXPECT_EQ(get_number(queue), 1); });
  has_room.await();
}

TEST_F(QueueDeliveryTest, ClosingEndsOtherThreadsWaitsAndLeavesTakenItemsGood) {
  auto queue = client.create_queue();
  put_number(queue, 5);
  const auto item = queue.get();
  const std::jthread waiter([&] { EXPECT_THROW(static_cast<void>(queue.get(kLongTimeout)), Closed); });
  daemon.await_sleepers(1);
  queue.close();
  EXPECT_THROW(put_number(queue, 6), Closed);
  EXPECT_EQ(number_in(item), 5);
}

TEST_F(QueueDeliveryTest, AForkedChildLeavesItsParentsItemAlone) {
  const auto queue = client.create_queue();
  put_number(queue, 1);
  std::optional item = queue.get();
  in_process([&] {
    EXPECT_THROW(static_cast<void>(item->part()), Closed);
    item.reset();
  });
  put_number(queue, 2);
  EXPECT_EQ(number_in(*item), 1);
}

}  // namespace
}  // namespace cuev::test
