// Messages under way. channel_ends_test.cpp has joining, leaving and dying.
#include <thread>

#include "tests/harness/fixtures.hpp"
#include "tests/harness/messages.hpp"

namespace cuev::test {
namespace {

class ChannelTest : public ModeTest {};
CUEV_IN_EVERY_MODE(ChannelTest);

TEST_P(ChannelTest, EveryConsumerGetsEveryMessageInOrder) {
  constexpr std::uint64_t count = 300;
  const auto channel = create_channel(3);
  const auto consume = [&] {
    auto stream = make_stream();
    const auto consumer = client.open_channel("channel").consumer();
    std::vector<const std::uint64_t*> values;
    for (std::uint64_t n = 1; n <= count; ++n) {
      Message message = consumer.receive(stream.where(), kLongTimeout);
      EXPECT_EQ(message.ticket(), Ticket{n});
      EXPECT_EQ(message.size(), 8);
      EXPECT_EQ(metadata_of(message), 7 * n);
      EXPECT_EQ(reinterpret_cast<std::uintptr_t>(message.data()) % 4096, 0);
      values.push_back(&stream.load(message.data()));
      message.release(stream.where());
    }
    EXPECT_THROW(static_cast<void>(consumer.receive(stream.where(), kLongTimeout)), EndOfStream);
    stream.finish();
    for (std::uint64_t n = 1; n <= count; ++n) ASSERT_EQ(*values[n - 1], 7 * n);
  };
  auto first = fork_process(consume);
  auto second = fork_process(consume);
  in_process([&] {
    auto stream = make_stream();
    const auto producer = channel.producer();
    producer.wait_for_consumers(2, kLongTimeout);
    for (std::uint64_t n = 1; n <= count; ++n) send(stream, producer, 7 * n);
  });
  first.expect_success();
  second.expect_success();
}

TEST_P(ChannelTest, TriesNeverWaitAndTimeoutsChangeNothing) {
  const auto channel = create_channel(1);
  in_process([&] {
    auto stream = make_stream();
    const auto producer = channel.producer();
    const auto acquire = [&] { return producer.acquire(stream.where(), 1ms); };
    auto slot = producer.try_acquire(stream.where());
    ASSERT_TRUE(slot);
    EXPECT_THAT(acquire, fails_with<TimeoutError>("\"channel\"", "holds every slot"));
    fill_and_publish(stream, *slot, 1);
    EXPECT_THAT(acquire, fails_with<TimeoutError>("no consumer has joined"));
    const auto consumer = channel.consumer();
    EXPECT_THAT(acquire, fails_with<TimeoutError>("a consumer still has"));
    EXPECT_FALSE(producer.try_acquire(stream.where()));
    EXPECT_EQ(receive(stream, consumer), 1);
    EXPECT_FALSE(consumer.try_receive(stream.where()));
    EXPECT_THAT([&] { return consumer.receive(stream.where(), 1ms); },
                fails_with<TimeoutError>("message 2", "not published"));
    send(stream, producer, 2);
    EXPECT_EQ(consumer.try_receive(stream.where())->ticket(), Ticket{2});
  });
}

TEST_P(ChannelTest, DroppedSlotsUseNoTicketAndPublishesKeepTheirOrder) {
  const auto channel = create_channel(3);
  in_process([&] {
    auto stream = make_stream();
    const auto producer = channel.producer();
    const auto consumer = channel.consumer();
    for (std::uint64_t n = 0; n < 10; n += 2) {
      std::optional<Slot> dropped = producer.acquire(stream.where(), kLongTimeout);
      Slot first = producer.acquire(stream.where(), kLongTimeout);
      Slot second = producer.acquire(stream.where(), kLongTimeout);
      fill_and_publish(stream, second, n + 2);
      fill_and_publish(stream, first, n + 1);
      EXPECT_EQ(channel.published(), Ticket{n});
      dropped.reset();
      EXPECT_EQ(channel.published(), Ticket{n + 2});
      EXPECT_EQ(receive(stream, consumer), n + 1);
      EXPECT_EQ(receive(stream, consumer), n + 2);
    }
  });
}

TEST_P(ChannelTest, ReleasesTakeEffectInOrder) {
  const auto channel = create_channel(2);
  in_process([&] {
    auto stream = make_stream();
    const auto producer = channel.producer();
    const auto consumer = channel.consumer();
    send(stream, producer, 1);
    send(stream, producer, 2);
    Message first = consumer.receive(stream.where());
    consumer.receive(stream.where()).release(stream.where());
    EXPECT_FALSE(producer.try_acquire(stream.where()));
    first.release(host);
    const Slot one = producer.acquire(host, kLongTimeout);
    const Slot other = producer.acquire(host, kLongTimeout);
    EXPECT_NE(one.offset(), other.offset());
    EXPECT_THROW(first.release(host), Closed);
    EXPECT_THROW(static_cast<void>(first.data()), Closed);
  });
}

class ChannelStreamTest : public ModeTest {};
CUEV_ON_STREAMS(ChannelStreamTest);

TEST_P(ChannelStreamTest, AStreamWaitsForTheProducersWrites) {
  const auto channel = create_channel(1);
  const Signal gate;
  auto writer = fork_process([&] {
    auto stream = make_stream();
    const auto producer = channel.producer();
    Slot slot = producer.acquire(stream.where());
    static_cast<void>(slot.data());
    stream.hold_until(gate);
    fill_and_publish(stream, slot, 42);
    stream.finish();
  });
  in_process([&] {
    auto stream = make_stream();
    auto careless = make_stream();
    const void* memory = channel.buffer()->data();
    const auto consumer = channel.consumer();
    wait_until("the message", [&] { return channel.published() == Ticket{1}; });
    const auto& too_early = careless.load(memory);
    careless.finish();
    EXPECT_EQ(too_early, 0);
    EXPECT_FALSE(consumer.try_receive(host));
    const auto& value = queue_receive(stream, consumer);
    EXPECT_TRUE(stream.is_held_up());
    gate.raise();
    stream.finish();
    EXPECT_EQ(value, 42);
  });
  writer.expect_success();
}

TEST_P(ChannelStreamTest, ASlotIsNotOverwrittenUnderALeavingConsumersReads) {
  const auto channel = create_channel(1);
  const Signal gate;
  const Signal left;
  auto reader = fork_process([&] {
    auto stream = make_stream();
    static_cast<void>(channel.buffer()->data());
    auto consumer = channel.consumer();
    Message message = consumer.receive(stream.where(), kLongTimeout);
    stream.hold_until(gate);
    const auto& value = stream.load(message.data());
    consumer.close();
    message.release(stream.where());
    left.raise();
    stream.finish();
    EXPECT_EQ(value, 1);
  });
  in_process([&] {
    auto stream = make_stream();
    const auto producer = channel.producer();
    const auto other = channel.consumer();
    producer.wait_for_consumers(2, kLongTimeout);
    send(stream, producer, 1);
    EXPECT_EQ(receive(stream, other), 1);
    left.await();
    EXPECT_FALSE(producer.try_acquire(host));
    send(stream, producer, 2);
    EXPECT_TRUE(stream.is_held_up());
    gate.raise();
    EXPECT_EQ(receive(stream, other), 2);
  });
  reader.expect_success();
}

TEST_P(ChannelStreamTest, APublishThatIsPutOffStillWaitsForItsStream) {
  const auto channel = create_channel(3);
  in_process([&] {
    const Signal gate;
    auto stream = make_stream();
    const auto producer = channel.producer();
    const auto consumer = channel.consumer();
    Slot first = producer.acquire(host);
    Slot second = producer.acquire(stream.where());
    first.publish(host, 0);
    channel.synchronize(Ticket{1}, kLongTimeout);
    first = std::exchange(second, producer.acquire(stream.where()));
    static_cast<void>(second.data());
    stream.hold_until(gate);
    fill_and_publish(stream, second, 3);
    first.publish(host, 0);
    EXPECT_EQ(channel.published(), Ticket{3});
    EXPECT_THROW(channel.synchronize(Ticket{3}, 100ms), TimeoutError);
    gate.raise();
    channel.synchronize(Ticket{3}, kLongTimeout);
  });
}

TEST_P(ChannelStreamTest, TheHostNeverWaitsToPublishBehindAStream) {
  const auto channel = create_channel(2);
  in_process([&] {
    const Signal gate;
    auto stream = make_stream();
    const auto producer = channel.producer();
    stream.hold_until(gate);
    producer.acquire(stream.where()).publish(stream.where(), 0);
    producer.acquire(host).publish(host, 0);
    EXPECT_THROW(channel.synchronize(Ticket{2}, 100ms), TimeoutError);
    gate.raise();
    channel.synchronize(Ticket{2}, kLongTimeout);
  });
}

TEST_P(ChannelStreamTest, ADroppedSlotWaitsForTheWritesAlreadyQueued) {
  const auto channel = create_channel(1);
  in_process([&] {
    const Signal gate;
    auto stream = make_stream();
    const auto producer = channel.producer();
    {
      const Slot slot = producer.acquire(stream.where());
      stream.hold_until(gate);
    }
    EXPECT_THAT([&] { return producer.acquire(host, 50ms); }, fails_with<TimeoutError>("still writing"));
    gate.raise();
    EXPECT_EQ(producer.acquire(host, kLongTimeout).size(), 100);
  });
}

TEST_P(ChannelStreamTest, ABufferWithUnnumberedWritesPendingBacksNoOtherChannel) {
  const auto channel = create_channel(1);
  in_process([&] {
    const Signal gate;
    auto stream = make_stream();
    auto producer = channel.producer();
    {
      const auto consumer = channel.consumer();
      const Slot slot = producer.acquire(stream.where());
      stream.hold_until(gate);
    }
    producer.close();
    EXPECT_THAT([&] { return client.create_channel({}, 8, channel.buffer(), {.slots = 1}); },
                fails_with<InvalidArgument>("while it was writing"));
    gate.raise();
  });
}

TEST_P(ChannelStreamTest, HostSlotsCanBeUploadedFrom) {
  const auto kind = GetParam() == Mode::Ipc ? EventKind::ipc : EventKind::counter;
  const auto channel = client.create_channel({}, PinnedReader::kBytes, host, {.slots = 1, .kind = kind});
  EXPECT_EQ(channel.kind(), kind);
  auto writer = fork_process([&] {
    TestStream thread(std::nullopt);
    const auto producer = channel.producer();
    for (std::uint64_t n = 1; n <= 50; ++n) send(thread, producer, n);
    EXPECT_EQ(driver::started(), kind == EventKind::ipc);
  });
  in_process([&] {
    auto stream = make_stream();
    const PinnedReader reader(stream);
    channel.buffer()->pin();
    const auto consumer = channel.consumer();
    std::vector<const std::uint64_t*> values;
    while (values.size() < 50)
      values.push_back(&reader.read(consumer.receive(stream.where(), kLongTimeout).data()));
    stream.finish();
    for (std::uint64_t n = 1; n <= 50; ++n) ASSERT_EQ(*values[n - 1], n);
  });
  writer.expect_success();
}

using HostChannelTest = DaemonTest;

TEST_F(HostChannelTest, ThreadsShareAProducerAndAConsumer) {
  constexpr std::uint64_t each = 3000;
  const auto channel = client.create_channel({}, 8, host, {.slots = 3});
  auto producer = channel.producer();
  const auto consumer = channel.consumer();
  std::atomic<std::uint64_t> sum{0};
  const auto consume = [&] {
    try {
      for (;;) {
        const Message message = consumer.receive(host, kLongTimeout);
        EXPECT_EQ(*static_cast<const std::uint64_t*>(message.data()), metadata_of(message));
        sum += metadata_of(message);
      }
    } catch (const EndOfStream&) {
      return;
    }
  };
  const auto produce = [&] {
    TestStream stream(std::nullopt);
    for (std::uint64_t n = 1; n <= each; ++n) {
      if (n % 5 == 0) static_cast<void>(producer.try_acquire(host));
      send(stream, producer, n);
    }
  };
  {
    const std::array readers{std::jthread(consume), std::jthread(consume)};
    static_cast<void>(std::array{std::jthread(produce), std::jthread(produce), std::jthread(produce),
                                 std::jthread(produce)});
    producer.close();
  }
  EXPECT_EQ(sum, 4 * each * (each + 1) / 2);
}

TEST_F(HostChannelTest, ADroppedSlotGoesToAThreadThatWaitsForAnother) {
  const auto channel = client.create_channel({}, 8, host, {.slots = 2});
  const auto producer = channel.producer();
  const auto consumer = channel.consumer();
  producer.acquire(host).publish(host, 0);
  std::optional<Slot> held = producer.acquire(host);
  // The check runs only inside a wait that has gone on for a while.
  const InterruptScope scope([&] { std::jthread([&] { held.reset(); }).join(); });
  const auto start = support::Clock::now();
  EXPECT_EQ(producer.acquire(host, kLongTimeout).offset(), 4096);
  EXPECT_LT(support::Clock::now() - start, kLongTimeout);
}

TEST_F(HostChannelTest, BadArgumentsAreNamedAndLoseNothing) {
  const auto create = [&](std::size_t bytes, ChannelOptions options) {
    return [=, this] { return client.create_channel("bad", bytes, host, options); };
  };
  EXPECT_THAT(create(0, {}), fails_with<InvalidArgument>("slot_bytes"));
  EXPECT_THAT(create(SIZE_MAX, {}), fails_with<InvalidArgument>("slot_bytes"));
  EXPECT_THAT(create(1, {.slots = 0}), fails_with<InvalidArgument>("slots"));
  EXPECT_THAT(create(1, {.metadata_bytes = 1 << 20}), fails_with<InvalidArgument>("metadata_bytes"));
  EXPECT_THROW(create(std::size_t{1} << 44, {})(), LimitExceeded);
  EXPECT_THROW(static_cast<void>(client.create_channel({}, 1, std::shared_ptr<SharedBuffer>())),
               InvalidArgument);

  const auto channel = client.create_channel("good", 8, host, {.metadata_bytes = 4});
  EXPECT_THAT([&] { return client.create_channel("good", 8, host); }, fails_with<AlreadyExists>("a channel"));
  EXPECT_THAT([&] { return client.open_buffer("good"); }, fails_with<InvalidArgument>("open_channel"));
  EXPECT_THAT([&] { return client.open_channel(channel.buffer()->name()); },
              fails_with<InvalidArgument>("open_buffer"));
  const auto producer = channel.producer();
  EXPECT_THROW(producer.wait_for_consumers(65), InvalidArgument);
  EXPECT_THAT([&] { producer.wait_for_consumers(1, 1ms); }, fails_with<TimeoutError>("0 of 1"));
  Slot slot = producer.acquire(host);
  EXPECT_THAT([&] { slot.publish(host, 9); }, fails_with<InvalidArgument>("larger channel"));
  EXPECT_THROW(slot.publish(host, 8, std::array<std::byte, 5>{}), InvalidArgument);
  slot.publish(host, 8, std::array<std::byte, 4>{});
  EXPECT_THROW(slot.publish(host, 8), Closed);
  EXPECT_EQ(channel.consumer().receive(host).metadata().size(), 4);
}

}  // namespace
}  // namespace cuev::test
