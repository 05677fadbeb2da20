// Channels in `latest` mode.
#include <sched.h>

#include <csignal>
#include <future>
#include <thread>

#include "proto/loans.hpp"
#include "tests/harness/fixtures.hpp"
#include "tests/harness/messages.hpp"

namespace cuev::test {
namespace {

class LatestTest : public ModeTest {
 protected:
  Channel create_latest(std::size_t slots) { return create_channel(slots, ChannelMode::latest); }
};
CUEV_IN_EVERY_MODE(LatestTest);

TEST_P(LatestTest, AStoppedConsumerKeepsItsMessageAndHoldsNobodyUp) {
  const auto channel = create_latest(4);
  const Signal holding;
  const Signal all_sent;
  auto slow = fork_process([&] {
    auto stream = make_stream();
    const auto consumer = channel.consumer();
    const Message first = consumer.receive(stream.where(), kLongTimeout);
    holding.raise();
    all_sent.await();
    const std::uint64_t& value = stream.load(first.data());
    stream.finish();
    EXPECT_EQ(value, 1);
    EXPECT_EQ(metadata_of(first), 1);
    EXPECT_EQ(receive(stream, consumer), 50);
    EXPECT_THROW(receive(stream, consumer), EndOfStream);
  });
  const Signal stopped;
  auto writer = fork_process([&] {
    auto stream = make_stream();
    const auto producer = channel.producer();
    send(stream, producer, 1);
    stopped.await();
    for (std::uint64_t n = 2; n <= 50; ++n) send(stream, producer, n);
    stream.finish();
  });
  holding.await();
  slow.signal(SIGSTOP);
  await_stopped(slow.pid());
  stopped.raise();
  writer.expect_success();
  in_process([&] {
    auto stream = make_stream();
    EXPECT_EQ(receive(stream, channel.consumer()), 50);
  });
  all_sent.raise();
  slow.signal(SIGCONT);
  slow.expect_success();
}

TEST_P(LatestTest, AProducerKilledInTheMiddleOfAWriteLeavesTheLastGoodMessage) {
  const auto channel = create_latest(3);
  const auto early = channel.consumer();
  const Signal never;
  const Signal writing;
  auto writer = fork_process([&] {
    auto stream = make_stream();
    const auto producer = channel.producer();
    for (std::uint64_t n = 1; n <= 7; ++n) send(stream, producer, n);
    stream.finish();
    std::array slots{producer.acquire(stream.where()), producer.acquire(stream.where())};
    for (const Slot& slot : slots) stream.store(slot.data(), 666);
    stream.finish();
    EXPECT_FALSE(producer.try_acquire(stream.where()));
    if (on_gpu()) {
      stream.hold_until(never);
      slots[0].publish(stream.where(), 8);
    }
    if (!HasFailure()) writing.raise();
    wait_to_be_killed();
  });
  writing.await();
  writer.kill();
  in_process([&] {
    auto stream = make_stream();
    const auto consumer = client.open_channel("channel", 0s).consumer();
    EXPECT_EQ(receive(stream, consumer), 7);
    EXPECT_THAT([&] { return receive(stream, consumer); }, fails_with<PeerLost>("message 8", "died"));
  });
}

class StreamLatestTest : public LatestTest {};
CUEV_ON_STREAMS(StreamLatestTest);

TEST_P(StreamLatestTest, AMessageIsNotGivenOutBeforeItsDataIsThere) {
  const auto channel = create_latest(3);
  in_process([&] {
    const Signal gate;
    auto writing = make_stream();
    const auto producer = channel.producer();
    const auto consumer = channel.consumer();
    send(writing, producer, 1);
    writing.finish();
    writing.hold_until(gate);
    producer.acquire(writing.where()).publish(writing.where(), 2);
    producer.acquire(writing.where()).publish(writing.where(), 3);
    EXPECT_THAT([&] { return producer.acquire(writing.where(), 1ms); },
                fails_with<TimeoutError>("still writing"));
    const Message first = consumer.receive(host, kLongTimeout);
    EXPECT_EQ(first.ticket(), Ticket{1});
    EXPECT_FALSE(consumer.try_receive(writing.where()));
    gate.raise();
    writing.finish();
    EXPECT_EQ(channel.published(), Ticket{3});
  });
}

TEST_P(StreamLatestTest, ASlotIsKeptUntilTheReadsOfAReleaseAreDone) {
  const auto channel = create_latest(3);
  const Signal gate;
  const Signal released;
  auto reader = fork_process([&] {
    auto stream = make_stream();
    const auto consumer = channel.consumer();
    Message message = consumer.receive(stream.where(), kLongTimeout);
    const void* data = message.data();
    stream.hold_until(gate);
    const std::uint64_t& value = stream.load(data);
    message.release(stream.where());
    released.raise();
    stream.finish();
    EXPECT_EQ(value, 1);
    EXPECT_EQ(receive(stream, consumer), 20);
  });
  in_process([&] {
    auto stream = make_stream();
    const auto producer = channel.producer();
    send(stream, producer, 1);
    released.await();
    for (std::uint64_t n = 2; n <= 20; ++n) send(stream, producer, n);
    stream.finish();
  });
  gate.raise();
  reader.expect_success();
}

using CudaLatestTest = CudaTest;

TEST_F(CudaLatestTest, AReleaseThatFailsStillEndsTheLoan) {
  const auto channel = client.create_channel({}, 8, host, {.slots = 3, .mode = ChannelMode::latest});
  in_process([&] {
    TestStream on_host(std::nullopt);
    const TestStream stream(0);
    const auto producer = channel.producer();
    const auto failing = channel.consumer();
    const auto other = channel.consumer();
    send(on_host, producer, 1);
    std::optional message = failing.receive(stream.get());
    send(on_host, producer, 2);
    EXPECT_FALSE(other.try_receive(host));
    const Graph capture(stream, [&] { message.reset(); });
    EXPECT_EQ(receive(on_host, other), 2);
    EXPECT_THAT([&] { return failing.try_receive(host); }, fails_with<InvalidArgument>("capturing"));
  });
}

class HostLatestTest : public DaemonTest {
 protected:
  Channel create(std::size_t slots, const char* name = "channel") {
    return client.create_channel(name, 4096, host, {.slots = slots, .mode = ChannelMode::latest});
  }

  TestStream stream{std::nullopt};
};

TEST_F(HostLatestTest, NeedsThreeSlotsAndNoConsumer) {
  EXPECT_THAT([&] { return create(2); }, fails_with<InvalidArgument>("latest", "from 3"));
  const auto producer = create(3).producer();
  for (std::uint64_t n = 1; n <= 10; ++n) send(stream, producer, n);
  const auto channel = client.open_channel("channel", 0s);
  EXPECT_EQ(channel.mode(), ChannelMode::latest);
  EXPECT_EQ(receive(stream, channel.consumer()), 10);
  for (std::uint64_t n = 11; n <= 20; ++n) send(stream, producer, n);
  const auto consumer = channel.consumer();
  EXPECT_EQ(receive(stream, consumer), 20);
  EXPECT_THAT([&] { return consumer.receive(host, 1ms); }, fails_with<TimeoutError>("none has completed"));
}

TEST_F(HostLatestTest, WithNoRoomAConsumerWaitsUnlessItHoldsAMessageItself) {
  const auto channel = create(3);
  const auto producer = channel.producer();
  const auto holder = channel.consumer();
  const auto other = channel.consumer();
  send(stream, producer, 1);
  Message held = holder.receive(host);
  EXPECT_EQ(receive(stream, other), 1);  // the same message takes no more room
  for (std::uint64_t n = 2; n <= 5; ++n) send(stream, producer, n);

  EXPECT_THAT([&] { return holder.try_receive(host); }, fails_with<LimitExceeded>("release before"));
  EXPECT_THAT([&] { return other.receive(host, 1ms); }, fails_with<TimeoutError>("more slots"));
  EXPECT_FALSE(Waitable(other, host).query());
  const Signal ready;
  const auto subscription = Waitable(other, host).on_ready([&] { ready.raise(); });
  held.release(host);
  ready.await();
  EXPECT_EQ(receive(stream, other), 5);
  EXPECT_EQ(receive(stream, holder), 5);
}

TEST_F(HostLatestTest, AConsumerThatFoundNoRoomIsNotStarvedByAGreedyOne) {
  const auto channel = create(3);
  const auto producer = channel.producer();
  const auto greedy = channel.consumer();
  const auto other = channel.consumer();
  send(stream, producer, 1);
  Message held = greedy.receive(host);
  send(stream, producer, 2);
  EXPECT_FALSE(other.try_receive(host));
  held.release(host);
  held = greedy.receive(host);
  send(stream, producer, 3);
  EXPECT_TRUE(Waitable(other, host).query());
  EXPECT_EQ(receive(stream, other), 2);
}

// Only for a process that has not connected yet, since closing the table drops its liveness lock.
proto::Ring map_ring(const Daemon& daemon) {
  RawClient raw(daemon.socket());
  raw.greet();
  raw.send(
      proto::encode(proto::Request{2, proto::OpenByName{.name = "channel", .kind = proto::Kind::channel}}));
  const proto::RingShape shape =
      std::get<proto::ChannelDetails>(raw.receive_as<proto::Opened>().details).shape;
  return {raw.take_fd().get(), shape};
}

// Moves this thread to one of the cores that it may use. False if it has too few.
bool pin_to_core(int index) {
  cpu_set_t cores;
  EXPECT_EQ(::sched_getaffinity(0, sizeof cores, &cores), 0);
  for (std::size_t core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &cores) && index-- != 0) CPU_CLR(core, &cores);
  }
  return ::sched_setaffinity(0, sizeof cores, &cores) == 0;
}

bool loses_every_try(const std::function<void()>& call) {
  try {
    call();
    return false;
  } catch (const TimeoutError& error) {
    return std::string_view(error.what()).find("kept changing it") != std::string_view::npos;
  }
}

// A call loses every try only while the joiner runs beside it, so each has a core, and calls are repeated.
TEST_F(HostLatestTest, BothEndsKeepToTheirTimeoutsWhileConsumersNeverStopJoining) {
  if (!std::async(std::launch::async, pin_to_core, 1).get()) GTEST_SKIP() << "this needs two cores";
  const auto channel = create(3);
  const auto joiner = fork_process([&] {
    pin_to_core(1);
    const proto::Ring ring = map_ring(daemon);
    for (;;) ++ring.header().joins;
  });
  in_process([&] {
    pin_to_core(0);
    const proto::Ring ring = map_ring(daemon);
    const auto producer = channel.producer();
    const auto consumer = channel.consumer();
    // They make a try last longer than it takes the joiner's core to fetch the count.
    std::vector<Consumer> bystanders;
    while (bystanders.size() < proto::kMaxConsumers - 1) bystanders.push_back(channel.consumer());
    wait_until("the producer to give up",
               [&] { return loses_every_try([&] { static_cast<void>(producer.acquire(host, 0s)); }); });
    wait_until("the consumer to give up", [&] {
      joiner.signal(SIGSTOP);
      send(stream, producer, 1);
      joiner.signal(SIGCONT);
      for (const auto before = ring.header().joins.load(); ring.header().joins == before;) continue;
      return loses_every_try([&] { static_cast<void>(consumer.receive(host, 0s)); });
    });
  });
}

TEST_F(HostLatestTest, AConsumerThatIsStoppedInsideReceiveHoldsNoOtherUp) {
  const auto channel = create(3);
  const auto producer = channel.producer();
  const auto stopped = channel.consumer();
  const auto other = channel.consumer();
  send(stream, producer, 1);
  in_process([&] {  // leaves the claim that it would have
    const proto::Ring ring = map_ring(daemon);
    EXPECT_TRUE(proto::Loans(ring).claim(0, 0, 1));
  });
  send(stream, producer, 2);
  EXPECT_EQ(metadata_of(other.receive(host, 0s)), 2);
}

TEST_F(HostLatestTest, AssigningTheNewMessageGivesBackTheOldOne) {
  const auto channel = create(4);
  const auto producer = channel.producer();
  const auto consumer = channel.consumer();
  send(stream, producer, 0);
  Message current = consumer.receive(host);
  for (std::uint64_t n = 1; n <= 20; ++n) {
    for (int extra = 0; extra < 5; ++extra) send(stream, producer, n);
    EXPECT_EQ(stream.load(current.data()), n - 1);
    current = consumer.receive(host, 0s);
  }
}

TEST_F(HostLatestTest, AKilledConsumersLoanEndsEvenWithNoDaemon) {
  const auto channel = create(3);
  const auto producer = channel.producer();
  const auto consumer = channel.consumer();
  send(stream, producer, 1);
  const Signal holding;
  auto doomed = fork_process([&] {
    const Message message = channel.consumer().receive(host, kLongTimeout);
    holding.raise();
    wait_to_be_killed();
  });
  holding.await();
  daemon.kill();
  for (std::uint64_t n = 2; n <= 5; ++n) send(stream, producer, n);
  EXPECT_FALSE(consumer.try_receive(host));
  doomed.kill();
  EXPECT_EQ(receive(stream, consumer), 5);
}

TEST_F(HostLatestTest, ANewConsumerDoesNotInheritTheLoansOfItsPlace) {
  const auto channel = create(3);
  const auto producer = channel.producer();
  send(stream, producer, 1);
  const Signal holding;
  auto doomed = fork_process([&] {
    const auto consumer = channel.consumer();
    const Message message = consumer.receive(host, kLongTimeout);
    holding.raise();
    wait_to_be_killed();
  });
  holding.await();
  send(stream, producer, 2);
  doomed.kill();
  EXPECT_EQ(receive(stream, channel.consumer()), 2);
  EXPECT_EQ(receive(stream, channel.consumer()), 2);
}

TEST_F(HostLatestTest, TheNameOpensTheLastMessageUntilASuccessorTakesIt) {
  const auto old = create(3);
  auto producer = old.producer();
  send(stream, producer, 1);
  EXPECT_EQ(receive(stream, old.consumer()), 1);
  EXPECT_THROW(create(3), AlreadyExists);
  producer.abandon();
  EXPECT_THROW(static_cast<void>(client.create_counter("channel")), AlreadyExists);
  EXPECT_EQ(receive(stream, client.open_channel("channel", 0s).consumer()), 1);

  const auto successor = create(5);
  EXPECT_EQ(client.open_channel("channel", 0s).slots(), 5);
  EXPECT_EQ(receive(stream, old.consumer()), 1);
}

TEST_F(HostLatestTest, ConsumersAtFullSpeedNeverSeeATornMessageOrCostTheProducerASlot) {
  constexpr std::size_t word_count = 512;
  const auto channel = create(3);
  const auto read = [&] {
    for (int joins = 0; joins < 20; ++joins) {
      const auto consumer = channel.consumer();
      for (int count = 0; count < 20; ++count) {
        const Message message = consumer.receive(host, kLongTimeout);
        const std::span words(static_cast<const std::uint64_t*>(message.data()), word_count);
        std::this_thread::yield();
        ASSERT_EQ(std::ranges::count(words, message.ticket().value()), word_count);
      }
    }
  };
  const Signal enough;
  auto writer = fork_process([&] {
    const auto producer = channel.producer();
    for (std::uint64_t n = 1; !enough.raised(); ++n) {
      auto slot = producer.try_acquire(host);
      if (!slot) FAIL() << "no slot for message " << n;
      std::fill_n(static_cast<std::uint64_t*>(slot->data()), word_count, n);
      slot->publish(host, word_count * sizeof n);
    }
  });
  std::array readers{fork_process(read), fork_process(read), fork_process(read)};
  for (auto& reader : readers) reader.expect_success();
  enough.raise();
  writer.expect_success();
}

}  // namespace
}  // namespace cuev::test
