// A queue's messages reach somebody, or somebody is told.
#include <cuev/binding.hpp>
#include <thread>

#include "tests/harness/fixtures.hpp"
#include "tests/harness/messages.hpp"

namespace cuev::test {
namespace {

using testing::HasSubstr;

std::string stderr_of(const std::function<void()>& action) {
  testing::internal::CaptureStderr();
  action();
  return testing::internal::GetCapturedStderr();
}

class SuccessorTest : public ModeTest {};
CUEV_IN_EVERY_MODE(SuccessorTest);

TEST_P(SuccessorTest, StartsAtTheOldestMessageThatNobodyReceived) {
  const auto channel = create_channel(4);
  auto writer = fork_process([&] {
    auto stream = make_stream();
    const auto producer = channel.producer();
    for (std::uint64_t n = 1; n <= 12;) {
      try {
        send(stream, producer, n);
        ++n;
      } catch (const Closed&) {
        producer.wait_for_consumers(1, kLongTimeout);
      } catch (const PeerLost&) {
        producer.wait_for_consumers(1, kLongTimeout);
      }
    }
  });
  const auto receive_up_to = [&](const Consumer& consumer, std::uint64_t first, std::uint64_t last) {
    auto stream = make_stream();
    for (std::uint64_t n = first; n <= last; ++n) EXPECT_EQ(receive(stream, consumer), n);
  };
  in_process([&] { receive_up_to(channel.consumer(), 1, 2); });
  const Signal holding;
  auto doomed = fork_process([&] {
    const auto consumer = channel.consumer();
    receive_up_to(consumer, 3, 5);
    const Message sixth = consumer.receive(host, kLongTimeout);
    holding.raise();
    wait_to_be_killed();
  });
  holding.await();
  channel.synchronize(Ticket{9}, kLongTimeout);
  doomed.kill();
  in_process([&] { receive_up_to(channel.consumer(), 7, 12); });
  writer.expect_success();
}

class DeliveryTest : public DaemonTest {
 protected:
  Channel channel = client.create_channel("jobs", 8, host, {.slots = 3});
  TestStream stream{std::nullopt};
};

TEST_F(DeliveryTest, ConsumersThatFollowEachOtherAtFullSpeedMissNothing) {
  constexpr std::uint64_t last = 900;
  auto writer = fork_process([&] {
    const auto producer = channel.producer();
    for (std::uint64_t n = 1; n <= last;) {
      try {
        Slot slot = producer.acquire(host, kLongTimeout);
        *static_cast<std::uint64_t*>(slot.data()) = n++;
        slot.publish(host, sizeof n);
      } catch (const Closed&) {
        producer.wait_for_consumers(1, kLongTimeout);
      }
    }
  });
  for (std::uint64_t n = 1; n <= last;) {
    const auto consumer = channel.consumer();
    for (const std::uint64_t end = std::min(n + n % 5, last); n <= end; ++n) {
      const Message message = consumer.receive(host, kLongTimeout);
      ASSERT_EQ(*static_cast<const std::uint64_t*>(message.data()), n);
    }
  }
  writer.expect_success();
}

TEST_F(DeliveryTest, AProducerCanWaitUntilAllHaveReceivedThoughNotReleased) {
  const auto producer = channel.producer();
  const auto wait = [&] { producer.wait_for_delivery(0s); };
  wait();
  send(stream, producer, 1);
  EXPECT_THAT(wait, fails_with<TimeoutError>("no consumer has joined"));
  const auto quick = channel.consumer();
  auto slow = channel.consumer();
  send(stream, producer, 2);
  EXPECT_EQ(receive(stream, quick), 1);
  const Message held = quick.receive(host);
  EXPECT_THAT(wait, fails_with<TimeoutError>("has not received"));
  const std::jthread catching_up([&] { EXPECT_EQ(slow.receive(host).ticket(), Ticket{2}); });
  producer.wait_for_delivery(kLongTimeout);
}

TEST_F(DeliveryTest, ThatWaitFailsIfTheLastConsumerLeavesTooSoon) {
  const auto producer = channel.producer();
  auto consumer = channel.consumer();
  send(stream, producer, 1);
  send(stream, producer, 2);
  EXPECT_EQ(receive(stream, consumer), 1);
  consumer.close();
  EXPECT_THAT([&] { producer.wait_for_delivery(kLongTimeout); }, fails_with<Closed>("no consumer left"));
  EXPECT_EQ(receive(stream, channel.consumer()), 2);
  producer.wait_for_delivery(kLongTimeout);
}

TEST_F(DeliveryTest, AMessageBehindAHeldSlotIsNotDelivered) {
  const auto producer = channel.producer();
  const Slot held = producer.acquire(host);
  send(stream, producer, 1);
  EXPECT_THAT([&] { producer.wait_for_delivery(0s); }, fails_with<TimeoutError>("still holds"));
}

TEST_F(DeliveryTest, AKeptChannelOutlastsItsProducerAndItsConsumers) {
  const std::string said = stderr_of([&] {
    const auto producer = client.create_channel("kept", 8, host, {.keep = true}).producer();
    send(stream, producer, 1);
    send(stream, producer, 2);
  });
  EXPECT_EQ(said, "");
  EXPECT_EQ(receive(stream, client.open_channel("kept", 0s).consumer()), 1);
  EXPECT_EQ(receive(stream, client.open_channel("kept", 0s).consumer()), 2);
  EXPECT_THROW(static_cast<void>(client.create_channel("kept", 8, host)), AlreadyExists);
  client.remove("kept");
  EXPECT_THROW(static_cast<void>(client.open_channel("kept", 0s)), NotFound);
}

TEST_F(DeliveryTest, MessagesThatGoWithTheLastHolderAreReported) {
  EXPECT_EQ(stderr_of([&] { send(stream, channel.producer(), 1); }), "");  // a consumer may still come
  EXPECT_THAT(stderr_of([&] { channel.close(); }), HasSubstr("\"jobs\" has gone with 1 message(s)"));

  const std::string said = stderr_of([&] {
    const auto other = client.create_channel("other", 8, host);
    auto producer = other.producer();
    for (std::uint64_t n = 1; n <= 3; ++n) send(stream, producer, n);
    EXPECT_EQ(receive(stream, other.consumer()), 1);
    producer.abandon();
  });
  EXPECT_THAT(said, HasSubstr("has gone with 2 message(s)"));
}

TEST_F(DeliveryTest, MessagesThatFallBetweenTwoOverlappingConsumersAreReported) {
  const auto producer = channel.producer();
  auto consumer = channel.consumer();
  for (std::uint64_t n = 1; n <= 3; ++n) send(stream, producer, n);
  EXPECT_EQ(receive(stream, consumer), 1);
  consumer = channel.consumer();
  EXPECT_THAT(stderr_of([&] { send(stream, producer, 4); }), HasSubstr("nobody gets messages 2 to 3"));
  EXPECT_EQ(receive(stream, consumer), 4);
  EXPECT_THAT([&] { producer.wait_for_delivery(0s); }, fails_with<Closed>("messages 2 to 3"));
  consumer = channel.consumer();
  EXPECT_EQ(stderr_of([&] { send(stream, producer, 5); }), "");
  EXPECT_EQ(receive(stream, consumer), 5);
  producer.wait_for_delivery(0s);
}

TEST_F(DeliveryTest, AConsumerThatReceivesNothingMakesNoMessageComeAgain) {
  const auto producer = channel.producer();
  send(stream, producer, 1);
  send(stream, producer, 2);
  EXPECT_EQ(receive(stream, channel.consumer()), 1);
  static_cast<void>(channel.consumer());
  EXPECT_EQ(receive(stream, channel.consumer()), 2);
}

TEST_F(DeliveryTest, AFilledSlotIsDroppedSilentlyOnlyOnPurposeOrByAnException) {
  const auto producer = channel.producer();
  const auto fill = [&] {
    Slot slot = producer.acquire(host);
    stream.store(slot.data(), 1);
    return slot;
  };
  const std::string said = stderr_of([&] {
    static_cast<void>(producer.acquire(host));
    fill().discard();
    EXPECT_THROW(fill().publish(host, 9), InvalidArgument);
  });
  EXPECT_EQ(said, "");
  EXPECT_THAT(stderr_of(fill), HasSubstr("filled but never published"));
  EXPECT_EQ(channel.published(), Ticket{0});
}

TEST_F(DeliveryTest, AMessageThatIsPutBackComesAgainBeforeLaterOnes) {
  const auto producer = channel.producer();
  const auto consumer = channel.consumer();
  for (std::uint64_t n = 1; n <= 3; ++n) send(stream, producer, n);
  Message first = consumer.receive(host);
  const Message second = consumer.receive(host);
  Message third = consumer.receive(host);
  EXPECT_TRUE(binding::put_back(third));
  EXPECT_TRUE(binding::put_back(first));
  EXPECT_FALSE(producer.try_acquire(host));
  EXPECT_EQ(receive(stream, consumer), 1);
  EXPECT_EQ(receive(stream, consumer), 3);
  EXPECT_FALSE(consumer.try_receive(host));
}

TEST_F(DeliveryTest, EndsThatHoldEverySlotThemselvesAreToldSoButAPipelineWaits) {
  const auto hold_all = [&](const Producer& producer, const Consumer& consumer) {
    std::vector<Message> held;
    for (std::uint64_t n = 1; n <= 3; ++n) {
      send(stream, producer, n);
      held.push_back(consumer.receive(host));
    }
    return held;
  };
  const std::jthread producing([&] {
    const auto producer =
        client.create_channel({}, 8, host, {.slots = 3, .mode = ChannelMode::latest}).producer();
    producer.acquire(host).publish(host, 0);
    const std::array held{producer.acquire(host), producer.acquire(host)};
    EXPECT_THAT([&] { return producer.acquire(host); }, fails_with<LimitExceeded>("own unpublished"));
  });
  const auto other = client.create_channel({}, 8, host, {.slots = 3});
  const auto others_producer = other.producer();
  const auto pipeline = other.consumer();
  const auto handed_on = hold_all(others_producer, pipeline);
  EXPECT_TRUE(binding::is_blocked_by_itself(pipeline));
  std::thread([&] { static_cast<void>(handed_on.front().data()); }).join();
  EXPECT_FALSE(binding::is_blocked_by_itself(pipeline));

  const auto producer = channel.producer();
  const auto consumer = channel.consumer();
  const auto held = hold_all(producer, consumer);
  EXPECT_THAT([&] { return consumer.receive(host, 1ms); }, fails_with<TimeoutError>("own messages"));
  EXPECT_THAT([&] { return consumer.receive(host); }, fails_with<LimitExceeded>("own messages", "\"jobs\""));
}

TEST_F(DeliveryTest, ATraceCallbackMayUseTheEndThatItHearsOf) {
  const auto producer = channel.producer();
  const auto consumer = channel.consumer();
  std::vector<Ticket> received;
  const auto subscription = on_trace([&](const TraceEntry& entry) {
    if (entry.action != TraceAction::record) return;
    static_cast<void>(producer.try_acquire(host));
    if (entry.name.ends_with("#ready")) return;
    if (const auto message = consumer.try_receive(host)) received.push_back(message->ticket());
  });
  send(stream, producer, 1);
  send(stream, producer, 2);
  consumer.receive(host).release(host);
  EXPECT_THAT(received, testing::ElementsAre(Ticket{2}));
}

}  // namespace
}  // namespace cuev::test
