// What a channel and its ends give up when they close, and what lasts.
#include <thread>

#include "tests/harness/fixtures.hpp"
#include "tests/harness/messages.hpp"

namespace cuev::test {
namespace {

class ClosedConsumerTest : public ModeTest {};
CUEV_IN_EVERY_MODE(ClosedConsumerTest);

TEST_P(ClosedConsumerTest, KeepsItsMessageWhileTheOthersGoOn) {
  const auto channel = create_channel(3);
  const Signal over;
  auto leaver = fork_process([&] {
    auto stream = make_stream();
    auto consumer = channel.consumer();
    const Message kept = consumer.receive(stream.where(), kLongTimeout);
    channel.synchronize(Ticket{3}, kLongTimeout);
    daemon.await_sleepers(2);  // the producer, and the other consumer
    consumer.close();
    over.await();
    const std::uint64_t& value = stream.load(kept.data());
    stream.finish();
    EXPECT_EQ(value, 1);
    EXPECT_EQ(metadata_of(kept), 1);
  });
  auto stayer = fork_process([&] {
    auto stream = make_stream();
    const auto consumer = channel.consumer();
    for (std::uint64_t n = 1; n <= 20; ++n) EXPECT_EQ(receive(stream, consumer), n);
  });
  in_process([&] {
    auto stream = make_stream();
    const auto producer = channel.producer();
    producer.wait_for_consumers(2, kLongTimeout);
    for (std::uint64_t n = 1; n <= 20; ++n) send(stream, producer, n);
  });
  over.raise();
  stayer.expect_success();
  leaver.expect_success();
}

class ClosingTest : public DaemonTest {
 protected:
  Channel channel = client.create_channel("frames", 8, host, {.slots = 2});
  Producer producer = channel.producer();
  Consumer consumer = channel.consumer();
  TestStream stream{std::nullopt};
};

TEST_F(ClosingTest, AClosedConsumerCountsAsGoneWhateverItHolds) {
  send(stream, producer, 1);
  send(stream, producer, 2);
  const Message kept = consumer.receive(host);
  consumer.close();
  EXPECT_THAT([&] { return producer.acquire(host, kLongTimeout); }, fails_with<Closed>("no consumer left"));
  EXPECT_THROW(producer.wait_for_consumers(1, 0s), TimeoutError);
  const auto successor = channel.consumer();
  for (std::uint64_t n = 2; n <= 5; ++n) {
    EXPECT_EQ(receive(stream, successor), n);
    send(stream, producer, n + 1);
  }
  EXPECT_EQ(*static_cast<const std::uint64_t*>(kept.data()), 1);
}

TEST_F(ClosingTest, WhatAClosedConsumerReleasedOutOfTurnIsUsedAgain) {
  const auto other = channel.consumer();
  send(stream, producer, 1);
  send(stream, producer, 2);
  const Message kept = consumer.receive(host);
  consumer.receive(host).release(host);
  consumer.close();
  EXPECT_EQ(receive(stream, other), 1);
  for (std::uint64_t n = 2; n <= 300; ++n) {
    ASSERT_EQ(receive(stream, other), n);
    send(stream, producer, n + 1);
  }
  EXPECT_EQ(*static_cast<const std::uint64_t*>(kept.data()), 1);
}

TEST_F(ClosingTest, TheMemoryGoesWithTheLastSlotOrMessage) {
  const std::weak_ptr memory = channel.buffer();
  send(stream, producer, 7);
  Message message = consumer.receive(host);
  Slot slot = producer.acquire(host);
  channel.close();
  producer.close();
  consumer.close();
  EXPECT_EQ(*static_cast<const std::uint64_t*>(message.data()), 7);
  message.release(host);
  stream.store(slot.data(), 8);
  EXPECT_FALSE(memory.expired());
  slot.discard();
  EXPECT_TRUE(memory.expired());
}

TEST_F(ClosingTest, TheNameGoesThoughTheClosedObjectsLast) {
  for (const bool produces : {true, false}) {
    auto lone = client.create_channel("lone", 8, host);
    if (produces) {
      producer = lone.producer();
      producer.close();
    } else {
      consumer = lone.consumer();
      consumer.close();
    }
    lone.close();
    EXPECT_THROW(static_cast<void>(client.open_channel("lone", 0s)), NotFound);
  }
}

TEST_F(ClosingTest, EndsWaitForATicketWithTheChannelClosed) {
  channel.close();
  send(stream, producer, 1);
  producer.synchronize(Ticket{1}, 0s);
  consumer.synchronize(Ticket{1}, 0s);
  EXPECT_THROW(consumer.synchronize(Ticket{2}, 0s), TimeoutError);
  producer.abandon();
  EXPECT_THROW(consumer.synchronize(Ticket{2}, kLongTimeout), PeerLost);
}

using CudaSubscriptionTest = CudaTest;

TEST_F(CudaSubscriptionTest, OutlastsWhatItWasMadeFromWithOrWithoutTheDaemon) {
  for (const bool has_daemon : {true, false}) {
    auto channel = client.create_channel("channel", 8, host);
    auto event = client.create_counter("event");
    auto consumer = channel.consumer();
    const Signal never;
    auto writer = fork_process([&] {
      TestStream stream(0);
      const auto producer = channel.producer();
      stream.hold_until(never);
      producer.acquire(stream.where()).publish(stream.where(), 8);
      stream.record(event);
      wait_to_be_killed();
    });
    wait_until("the record", [&] { return event.issued() == Ticket{1}; });
    if (!has_daemon) daemon.kill();
    const std::array<Signal, 3> told;
    const auto raising = [&](std::size_t index) {
      return [&told, index](const PeerLost& /*error*/) { told.at(index).raise(); };
    };
    const std::array subscriptions{channel.on_broken(raising(0)), consumer.on_broken(raising(1)),
                                   event.on_broken(raising(2))};
    channel.close();
    consumer.close();
    event.close();
    writer.kill();
    for (const Signal& each : told) each.await();
  }
}

TEST_F(ClosingTest, ASubscriptionKeepsNoNameAndLeavesNoOpening) {
  const int before = daemon.openings();
  auto subscription = client.create_counter("watched").on_broken([](const PeerLost& /*error*/) {});
  EXPECT_THROW(static_cast<void>(client.open_event("watched", {.timeout = 0s})), NotFound);
  subscription.cancel();
  wait_until("its opening to go", [&] { return daemon.openings() == before; });
}

class ReconnectTest : public DaemonTest, public testing::WithParamInterface<ChannelMode> {};
INSTANTIATE_TEST_SUITE_P(, ReconnectTest, testing::Values(ChannelMode::queue, ChannelMode::latest));

TEST_P(ReconnectTest, AReaderThatHasSeenTheEndWaitsForTheNextProducer) {
  TestStream stream(std::nullopt);
  std::vector<Consumer> earlier;  // they hold the dead channels
  for (std::uint64_t life = 1; life <= 3; ++life) {
    const Signal open;
    auto writer = fork_process([&] {
      const auto producer = client.create_channel("camera", 8, host, {.mode = GetParam()}).producer();
      send(stream, producer, life);
      open.await();
      if (life == 2) exit_now();
    });
    const Consumer& consumer = earlier.emplace_back(client.open_channel("camera", kLongTimeout).consumer());
    open.raise();
    EXPECT_EQ(receive(stream, consumer), life);
    EXPECT_THROW(receive(stream, consumer), Error);
    writer.expect_success();
    EXPECT_THROW(static_cast<void>(client.open_channel("camera", 0s)), NotFound);
  }
}

TEST_P(ReconnectTest, SoDoesOneWhoseChannelLostItsCreatorBeforeAnyProducer) {
  const ChannelOptions options{.mode = GetParam()};
  auto creator = fork_process([&] {
    const auto created = client.create_channel("camera", 8, host, options);
    wait_to_be_killed();
  });
  const auto consumer = client.open_channel("camera", kLongTimeout).consumer();
  creator.kill();
  EXPECT_THROW(static_cast<void>(consumer.receive(host, kLongTimeout)), PeerLost);
  EXPECT_THAT([&] { return client.open_channel("camera", 0s); }, fails_with<NotFound>("has seen"));
  const auto next = client.create_channel("camera", 8, host, options);
  EXPECT_FALSE(client.open_channel("camera", 0s).consumer().try_receive(host));
}

}  // namespace
}  // namespace cuev::test
