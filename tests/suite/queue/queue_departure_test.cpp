// What a queue's processes see when others finish, stop or die.
#include "tests/suite/queue/queue_test.hpp"

namespace cuev::test {
namespace {

class QueueDepartureTest : public DaemonTest {
 protected:
  auto getting() {
    return [this] { static_cast<void>(queue.get(kLongTimeout)); };
  }

  // For an end that is not yet known. The daemon has dealt with all that came before the request.
  void expect_open_ended() {
    static_cast<void>(client.create_counter());
    EXPECT_THROW(static_cast<void>(queue.next(50ms)), TimeoutError);
  }

  Queue queue = client.create_queue("jobs", {.max_items = 2});
};

TEST_F(QueueDepartureTest, ADeadProducersItemsComeBeforeItsLoss) {
  auto first = fork_idle_producer(queue, 1);
  auto second = fork_idle_producer(queue, 2);
  first.kill();
  EXPECT_EQ(get_number(queue), 1);
  EXPECT_EQ(get_number(queue), 2);
  expect_open_ended();

  auto waiter = fork_process([&] { EXPECT_THAT(getting(), fails_with<PeerLost>("queue \"jobs\"", "died")); });
  daemon.await_sleepers(1);
  second.kill();
  waiter.expect_success();
  EXPECT_FALSE(queue.try_get());
  EXPECT_THROW(wait_any({queue}, kLongTimeout), PeerLost);
}

TEST_F(QueueDepartureTest, AnotherProducersCleanEndDoesNotHideADeath) {
  put_number(queue, 1);
  auto producer = fork_idle_producer(queue, 2);
  const std::string pid = std::to_string(producer.pid());
  const int openings = daemon.openings();
  producer.kill();
  wait_until("the death", [&] { return daemon.openings() < openings; });
  EXPECT_EQ(queue.get_many(2).size(), 2);
  queue.finish();
  EXPECT_THAT([&] { static_cast<void>(queue.next(kLongTimeout)); }, fails_with<PeerLost>(pid));
}

TEST_F(QueueDepartureTest, AReplacementIsWaitedForAndStartsAfresh) {
  fork_idle_producer(queue, 1).kill();
  EXPECT_EQ(get_number(queue), 1);
  EXPECT_THAT(getting(), fails_with<PeerLost>());
  const Token token = queue.share();
  EXPECT_THROW(static_cast<void>(queue.get(50ms)), TimeoutError);
  in_process([&] { put_number(client.open_queue(token), 2); });
  EXPECT_EQ(get_number(queue), 2);
  EXPECT_FALSE(queue.next(kLongTimeout));
}

TEST_F(QueueDepartureTest, TheEndWaitsForWhoeverHasYetToPut) {
  const Token token = queue.share();
  in_process([&] { put_number(queue, 1); });
  EXPECT_EQ(get_number(queue), 1);
  expect_open_ended();
  auto slow = client.open_queue(token);
  expect_open_ended();
  put_number(slow, 2);
  EXPECT_EQ(get_number(queue), 2);
  expect_open_ended();
  slow.close();
  EXPECT_FALSE(queue.next(kLongTimeout));
  EXPECT_THROW(static_cast<void>(queue.get(1ms)), TimeoutError);  // another may still come
}

TEST_F(QueueDepartureTest, AProcessThatLeavesBeforeItsFirstPutEndsTheWaitToo) {
  const Token for_idle = queue.share();
  in_process([&] { static_cast<void>(client.open_queue(for_idle)); });
  EXPECT_FALSE(queue.next(kLongTimeout));

  const Token for_failing = queue.share();
  in_process([&] { client.open_queue(for_failing).abandon("no simulator"); });
  EXPECT_THAT(getting(), fails_with<PeerLost>("no simulator"));
}

TEST_F(QueueDepartureTest, AProducerWithNothingToPutEndsTheWait) {
  queue.finish();
  EXPECT_FALSE(queue.next(kLongTimeout));

  auto unnamed = client.create_queue();
  const auto consumer = client.open_queue(unnamed.share());
  EXPECT_THROW(static_cast<void>(consumer.next(50ms)), TimeoutError);
  unnamed.close();
  EXPECT_FALSE(consumer.next(kLongTimeout));
}

TEST_F(QueueDepartureTest, AProducerThatIsStillStartingPutsOffTheLoss) {
  const Token token = queue.share();
  fork_idle_producer(queue, 1).kill();
  EXPECT_EQ(get_number(queue), 1);
  EXPECT_THROW(static_cast<void>(queue.get(100ms)), TimeoutError);
  in_process([&] { static_cast<void>(client.open_queue(token)); });
  EXPECT_THAT(getting(), fails_with<PeerLost>("died"));

  const Token for_idle = queue.share();
  in_process([&] { static_cast<void>(client.open_queue(for_idle)); });
  EXPECT_THAT(getting(), fails_with<PeerLost>("died"));
}

TEST_F(QueueDepartureTest, AConsumerThatDiesBeforeItsFirstGetEndsAPutsWait) {
  const Token token = queue.share();
  for (const std::uint64_t number : {1U, 2U}) put_number(queue, number);
  in_process([&] { client.open_queue(token).abandon(); });
  EXPECT_THAT([&] { put_number(queue, 3); }, fails_with<PeerLost>("no consumer"));
}

TEST_F(QueueDepartureTest, AConsumersOwnEarlierPutDoesNotHideTheLoss) {
  put_number(queue, 1);
  fork_idle_producer(queue, 2).kill();
  EXPECT_EQ(queue.get_many(2).size(), 2);
  EXPECT_THROW(static_cast<void>(queue.get()), PeerLost);
}

TEST_F(QueueDepartureTest, AThreadThatWaitsForTheEndDoesNotWaitForItself) {
  put_number(queue, 3);
  std::uint64_t count = 0;
  for (; const auto item = queue.next(kLongTimeout); ++count) {
    if (number_in(*item) > 1) put_number(queue, number_in(*item) - 1);
  }
  EXPECT_EQ(count, 3);
}

TEST_F(QueueDepartureTest, PutReportsDeadConsumersOnlyInPlaceOfWaiting) {
  auto consumer = fork_process(getting());
  daemon.await_sleepers(1);
  consumer.kill();
  for (const std::uint64_t number : {1U, 2U}) put_number(queue, number);
  EXPECT_THAT([&] { put_number(queue, 3); }, fails_with<PeerLost>("full", "no consumer"));
  EXPECT_FALSE(queue.try_put({}));
  EXPECT_EQ(get_number(queue), 1);
  put_number(queue, 3);
}

TEST_F(QueueDepartureTest, AStoppedConsumerHoldsOnlyItsOwnItem) {
  const Signal has_item;
  const Signal may_look;
  auto consumer = fork_process([&] {
    const auto item = queue.get(kLongTimeout);
    has_item.raise();
    may_look.await();
    EXPECT_EQ(number_in(item), 1);
  });
  put_number(queue, 1, 50'000);
  has_item.await();
  consumer.signal(SIGSTOP);
  for (std::uint64_t number = 2; number < 100; ++number) {
    put_number(queue, number, 50'000);
    EXPECT_EQ(get_number(queue), number);
  }
  may_look.raise();
  consumer.signal(SIGCONT);
  consumer.expect_success();
}

TEST_F(QueueDepartureTest, WithoutTheDaemonItemsStillFlowUntilThatNeedsIt) {
  auto producer = fork_idle_producer(queue, 1);
  put_number(queue, 2);
  EXPECT_EQ(queue.get_many(2).size(), 2);
  daemon.kill();
  put_number(queue, 3);
  EXPECT_EQ(get_number(queue), 3);
  EXPECT_THROW(put_number(queue, 4, 1 << 20), DaemonLost);
  queue.finish();
  producer.kill();
  EXPECT_THAT(getting(), testing::AnyOf(fails_with<PeerLost>("died"), fails_with<DaemonLost>("no producer")));
}

}  // namespace
}  // namespace cuev::test
