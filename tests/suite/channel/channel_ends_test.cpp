// Producers and consumers joining, leaving and dying.
#include <thread>

#include "tests/harness/fixtures.hpp"
#include "tests/harness/messages.hpp"

namespace cuev::test {
namespace {

class ChannelEndsTest : public ModeTest {};
CUEV_IN_EVERY_MODE(ChannelEndsTest);

TEST_P(ChannelEndsTest, ConsumersDrainAKilledProducerAndThenLearnOfIt) {
  const auto channel = create_channel(4);
  auto writer = fork_process([&] {
    auto stream = make_stream();
    const auto producer = channel.producer();
    send(stream, producer, 1);
    send(stream, producer, 2);
    const Slot half_written = producer.acquire(stream.where());
    wait_to_be_killed();
  });
  channel.synchronize(Ticket{2}, kLongTimeout);
  const std::string pid = std::to_string(writer.pid());
  writer.kill();
  in_process([&] {
    auto stream = make_stream();
    const auto consumer = channel.consumer();
    EXPECT_EQ(receive(stream, consumer), 1);
    EXPECT_EQ(receive(stream, consumer), 2);
    EXPECT_THAT([&] { return receive(stream, consumer); },
                fails_with<PeerLost>("message 3", "\"channel\"", pid, "died"));
    EXPECT_THROW(static_cast<void>(consumer.try_receive(host)), PeerLost);
  });
  EXPECT_THROW(static_cast<void>(channel.producer()), AlreadyExists);
  EXPECT_THAT([&] { return client.create_channel({}, 100, channel.buffer()); },
              fails_with<InvalidArgument>("producer died"));
}

TEST_P(ChannelEndsTest, ADeadConsumerIsDroppedAndTheRestCarryOn) {
  const auto channel = create_channel(2);
  const Signal holding;
  auto doomed = fork_process([&] {
    const auto consumer = channel.consumer();
    const Message message = consumer.receive(host, kLongTimeout);
    holding.raise();
    wait_to_be_killed();
  });
  auto survivor = fork_process([&] {
    auto stream = make_stream();
    const auto consumer = channel.consumer();
    for (std::uint64_t n = 1; n <= 10; ++n) EXPECT_EQ(receive(stream, consumer), n);
  });
  auto writer = fork_process([&] {
    auto stream = make_stream();
    const auto producer = channel.producer();
    producer.wait_for_consumers(2, kLongTimeout);
    for (std::uint64_t n = 1; n <= 10; ++n) send(stream, producer, n);
  });
  holding.await();
  channel.synchronize(Ticket{2}, kLongTimeout);
  EXPECT_THROW(channel.synchronize(Ticket{3}, 20ms), TimeoutError);
  doomed.kill();
  survivor.expect_success();
  writer.expect_success();
}

using CudaChannelTest = CudaTest;

TEST_F(CudaChannelTest, AProducerKilledWithDataUnfinishedFreesTheStreamAndFailsTheTicket) {
  const auto channel = client.create_channel("channel", 8, Device::ordinal(0));
  const Signal never;
  const Signal blocked;
  auto writer = fork_process([&] {
    TestStream stream(0);
    const auto producer = channel.producer();
    stream.hold_until(never);
    producer.acquire(stream.where()).publish(stream.where(), 8);
    wait_to_be_killed();
  });
  auto reader = fork_process([&] {
    const TestStream stream(0);
    const Signal told;
    const auto subscription = channel.on_broken([&](const PeerLost& /*error*/) { told.raise(); });
    const auto consumer = channel.consumer();
    const Message message = consumer.receive(stream.where(), kLongTimeout);
    blocked.raise();
    stream.finish();
    told.await();
    EXPECT_THAT([&] { channel.synchronize(message.ticket()); },
                fails_with<PeerLost>("message 1", "unfinished"));
  });
  blocked.await();
  writer.kill();
  reader.expect_success();
}

class HostChannelEndsTest : public DaemonTest {
 protected:
  Channel channel = client.create_channel("channel", 8, host, {.slots = 2});
  TestStream stream{std::nullopt};
};

TEST_F(HostChannelEndsTest, TheFirstConsumerStartsAtOneAndALaterOneAtTheNext) {
  const auto producer = channel.producer();
  send(stream, producer, 1);
  send(stream, producer, 2);
  const auto first = channel.consumer();
  const auto later = channel.consumer();
  EXPECT_EQ(receive(stream, first), 1);
  send(stream, producer, 3);
  EXPECT_EQ(receive(stream, first), 2);
  EXPECT_EQ(receive(stream, first), 3);
  send(stream, producer, 4);
  EXPECT_FALSE(producer.try_acquire(host));
  EXPECT_EQ(receive(stream, later), 3);
  EXPECT_TRUE(producer.try_acquire(host));
}

TEST_F(HostChannelEndsTest, ConsumersThatJoinAtFullSpeedNeverSeeAnOverwrittenSlot) {
  const auto steady = channel.consumer();
  auto writer = fork_process([&] {
    const auto producer = channel.producer();
    try {
      for (std::uint64_t n = 1;; ++n) {
        Slot slot = producer.acquire(host, kLongTimeout);
        *static_cast<std::uint64_t*>(slot.data()) = n;
        slot.publish(host, sizeof n);
      }
    } catch (const Closed&) {
      return;
    }
  });
  const auto check = [](const Consumer& consumer) {
    const Message message = consumer.receive(host, kLongTimeout);
    std::this_thread::yield();
    EXPECT_EQ(*static_cast<const std::uint64_t*>(message.data()), message.ticket().value());
  };
  const std::jthread draining([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) check(steady);
  });
  for (int joins = 0; joins < 300; ++joins) {
    const auto passing = channel.consumer();
    for (int i = 0; i < 3; ++i) check(passing);
  }
}

TEST_F(HostChannelEndsTest, AProducerWithNoConsumerLeftIsToldAndCanWaitForAnother) {
  const auto producer = channel.producer();
  const auto acquire = [&] { return producer.acquire(host, kLongTimeout); };
  send(stream, producer, 1);
  send(stream, producer, 2);
  in_process([&] { static_cast<void>(channel.consumer()); });
  EXPECT_THAT(acquire, fails_with<Closed>("no consumer left", "wait_for_consumers"));
  auto doomed = fork_process([&] {
    const auto consumer = channel.consumer();
    wait_to_be_killed();
  });
  producer.wait_for_consumers(1, kLongTimeout);
  doomed.kill();
  EXPECT_THAT(acquire, fails_with<PeerLost>("no consumer left", "died"));
  const auto consumer = channel.consumer();
  EXPECT_EQ(receive(stream, consumer), 1);
  send(stream, producer, 3);
}

TEST_F(HostChannelEndsTest, AProducerIsNeverDesertedDuringAHandOver) {
  const auto producer = channel.producer();
  auto consumer = channel.consumer();
  const std::jthread trying([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) ASSERT_NO_THROW(static_cast<void>(producer.try_acquire(host)));
  });
  for (int times = 0; times < 1000; ++times) consumer = channel.consumer();
}

TEST_F(HostChannelEndsTest, OnlyACloseIsTheEndOfTheStream) {
  const std::vector<std::function<void(Producer)>> ways_to_fail{
      [](Producer producer) { producer.abandon(); }, [](Producer /*open*/) { exit_now(); },
      [](Producer producer) {
        try {
          const Producer unwound = std::move(producer);
          throw std::runtime_error("failed");
        } catch (const std::runtime_error&) {
          return;
        }
      }};
  for (const auto& fail : ways_to_fail) {
    const auto failing = client.create_channel({}, 8, host);
    in_process([&] { fail(failing.producer()); });
    EXPECT_THAT([&] { return failing.consumer().receive(host, kLongTimeout); },
                fails_with<PeerLost>("without closing"));
  }
}

TEST_F(HostChannelEndsTest, ClosingSendsWhatWasPutOffAndEndsOtherThreadsWaits) {
  auto producer = channel.producer();
  auto consumer = channel.consumer();
  Slot held = producer.acquire(host);
  send(stream, producer, 1);
  producer.close();
  EXPECT_THROW(held.publish(host, 0), Closed);
  EXPECT_EQ(receive(stream, consumer), 1);
  EXPECT_THROW(receive(stream, consumer), EndOfStream);

  // They are of two channels, or closing one end could end the other's wait too, with another message.
  const auto full = client.create_channel({}, 8, host, {.slots = 1});
  const auto idle = client.create_channel({}, 8, host, {.slots = 1});
  const auto reader = full.consumer();
  const auto writer = idle.producer();
  producer = full.producer();
  consumer = idle.consumer();
  send(stream, producer, 1);
  const Message message = reader.receive(host);
  const std::jthread acquiring(
      [&] { EXPECT_THAT([&] { send(stream, producer, 2); }, fails_with<Closed>("is closed")); });
  const std::jthread receiving(
      [&] { EXPECT_THAT([&] { return consumer.receive(host); }, fails_with<Closed>("is closed")); });
  daemon.await_sleepers(2);
  consumer.close();
  producer.close();
}

TEST_F(HostChannelEndsTest, TheLimitOfConsumersCountsOnlyThosePresent) {
  std::vector<Consumer> consumers;
  while (consumers.size() < 64) consumers.push_back(channel.consumer());
  EXPECT_THAT([&] { return channel.consumer(); }, fails_with<LimitExceeded>("64"));
  consumers[9].close();
  consumers[9] = channel.consumer();
  const auto producer = channel.producer();
  producer.wait_for_consumers(64, 0s);
  send(stream, producer, 5);
  for (const auto& consumer : consumers) EXPECT_EQ(receive(stream, consumer), 5);
}

TEST_F(HostChannelEndsTest, ACleanlyClosedChannelsBufferAndNameServeAgain) {
  const auto reuse = [&] { return client.create_channel({}, 8, channel.buffer(), {.slots = 2}); };
  EXPECT_THROW(reuse(), AlreadyExists);
  send(stream, channel.producer(), 1);
  EXPECT_THROW(reuse(), AlreadyExists);  // its message has not been received
  auto consumer = client.open_channel("channel", 0s).consumer();
  EXPECT_THAT(reuse, fails_with<AlreadyExists>("still backs"));
  consumer.close();
  EXPECT_THAT([&] { return client.create_channel({}, 8, channel.buffer()); },
              fails_with<InvalidArgument>("16384 bytes"));
  const auto next = client.create_channel("channel", 8, channel.buffer(), {.slots = 2});
  EXPECT_EQ(next.buffer()->data(), channel.buffer()->data());
  EXPECT_THROW(static_cast<void>(channel.consumer()), Closed);
  send(stream, next.producer(), 2);
  EXPECT_EQ(receive(stream, next.consumer()), 2);
}

TEST_F(HostChannelEndsTest, ATokenOutlivesTheSenderAndNothingStaysBehind) {
  send(stream, channel.producer(), 9);
  const Token token = channel.share();
  const Token memory = channel.buffer()->share();
  static_cast<void>(client.open_buffer(memory));
  channel.close();
  EXPECT_THROW(static_cast<void>(channel.consumer()), Closed);
  EXPECT_THROW(static_cast<void>(client.open_channel("channel", 0s)), NotFound);
  EXPECT_EQ(receive(stream, client.open_channel(token).consumer()), 9);
  EXPECT_THROW(static_cast<void>(client.open_channel(token)), NotFound);
  EXPECT_THROW(static_cast<void>(client.open_buffer(memory)), NotFound);
  EXPECT_EQ(daemon.openings(), 0);
}

TEST_F(HostChannelEndsTest, AForkedChildLeavesItsParentsEndsAlone) {
  auto producer = channel.producer();
  auto consumer = channel.consumer();
  send(stream, producer, 1);
  std::optional<Message> message = consumer.receive(host);
  std::optional<Slot> slot = producer.acquire(host);
  in_process([&] {
    EXPECT_THAT([&] { return producer.acquire(host); }, fails_with<Closed>("fork"));
    EXPECT_THAT([&] { message->release(host); }, fails_with<Closed>("fork"));
    message.reset();
    slot.reset();
    producer.close();
    consumer.close();
    channel.close();
  });
  fill_and_publish(stream, *slot, 2);
  EXPECT_FALSE(producer.try_acquire(host));
  EXPECT_EQ(receive(stream, consumer), 2);
}

}  // namespace
}  // namespace cuev::test
