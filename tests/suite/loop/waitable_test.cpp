// Waits that have no thread of their own: descriptors, callbacks and wait_any; and stop tokens.
#include <poll.h>

#include <csignal>
#include <future>
#include <thread>

#include "tests/harness/fixtures.hpp"
#include "tests/harness/messages.hpp"

namespace cuev::test {
namespace {

bool is_readable(const Pollable& pollable, std::chrono::milliseconds within) {
  pollfd wanted{pollable.fd(), POLLIN, 0};
  return ::poll(&wanted, 1, static_cast<int>(within.count())) == 1;
}

bool fires(const Pollable& pollable) { return is_readable(pollable, kLongTimeout); }
bool stays_quiet(const Pollable& pollable) { return !is_readable(pollable, 30ms); }

std::ptrdiff_t thread_count() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
}

using WaitableTest = ModeTest;
CUEV_IN_EVERY_MODE(WaitableTest);

TEST_P(WaitableTest, DescriptorFiresWhenTheTicketCompletesAndNotWhenItIsIssued) {
  const auto event = create("event");
  const Signal gate;
  auto recorder = fork_process([&] {
    TestStream stream = make_stream();
    stream.record(event);
    stream.hold_until(gate);
    stream.record(event);
    stream.finish();
  });
  Pollable pollable({event, Ticket{1}});
  const int fd = pollable.fd();
  ASSERT_TRUE(fires(pollable));
  pollable.reset({event, Ticket{2}});
  if (on_gpu()) wait_until("the second record", [&] { return event.issued() == Ticket{2}; });
  EXPECT_TRUE(stays_quiet(pollable));
  gate.raise();
  ASSERT_TRUE(fires(pollable));
  EXPECT_TRUE(event.query(Ticket{2}));
  EXPECT_EQ(pollable.fd(), fd);
  recorder.expect_success();
}

TEST_P(WaitableTest, DescriptorFiresWhenTheRecorderDies) {
  const auto event = create("event");
  const Signal never;
  auto recorder = fork_process([&] {
    TestStream stream = make_stream();
    if (on_gpu()) stream.hold_until(never);
    stream.record(event);
    wait_to_be_killed();
  });
  wait_until("a record", [&] { return event.issued() == Ticket{1}; });
  const Waitable waitable(event, Ticket{on_gpu() ? 1U : 2U});
  const Pollable pollable(waitable);
  EXPECT_TRUE(stays_quiet(pollable));
  recorder.kill();
  ASSERT_TRUE(fires(pollable));
  EXPECT_THROW(static_cast<void>(waitable.query()), PeerLost);
  EXPECT_THROW(wait_any({waitable}), PeerLost);
}

TEST_P(WaitableTest, ChannelRunsOnDescriptorsAloneToItsEnd) {
  constexpr std::uint64_t count = 200;
  const auto channel = create_channel(2);
  auto sender = fork_process([&] {
    TestStream stream = make_stream();
    const auto producer = channel.producer();
    Pollable room(producer);
    for (std::uint64_t value = 1; value <= count; room.reset()) {
      ASSERT_TRUE(fires(room));
      if (auto slot = producer.try_acquire(stream.where())) fill_and_publish(stream, *slot, value++);
    }
    stream.finish();
  });
  in_process([&] {
    TestStream stream = make_stream();
    const auto consumer = channel.consumer();
    Pollable mail(consumer);
    for (std::uint64_t value = 1; value <= count; ++value, mail.reset()) {
      ASSERT_TRUE(fires(mail));
      const std::uint64_t& received = stream.load(consumer.receive(stream.where(), 0s).data());
      stream.finish();
      ASSERT_EQ(received, value);
    }
    ASSERT_TRUE(fires(mail));
    EXPECT_THROW(static_cast<void>(consumer.try_receive(host)), EndOfStream);
  });
  sender.expect_success();
}

using HostWaitableTest = DaemonTest;

TEST_F(HostWaitableTest, ProducersDescriptorWaitsForEachThingThatHoldsItUp) {
  const auto channel = client.create_channel("channel", 8, host, {.slots = 1});
  const auto producer = channel.producer();
  std::optional slot = producer.acquire(host);
  Pollable room(producer);
  EXPECT_TRUE(stays_quiet(room));
  slot.reset();
  ASSERT_TRUE(fires(room));

  producer.acquire(host).publish(host, 8);
  room.reset();
  EXPECT_TRUE(stays_quiet(room));
  auto consumer = channel.consumer();
  ASSERT_TRUE(fires(room));
  EXPECT_FALSE(producer.try_acquire(host));

  room.reset();
  auto message = consumer.receive(host);
  EXPECT_TRUE(stays_quiet(room));
  message.release(host);
  ASSERT_TRUE(fires(room));

  producer.acquire(host, 0s).publish(host, 8);
  room.reset();
  consumer.close();
  ASSERT_TRUE(fires(room));
  EXPECT_THROW(static_cast<void>(producer.try_acquire(host)), Closed);
}

// When the poller's thread asks about a producer, that closes the events of consumers that have left. One
// that closes could end the wait before its event had ended, so this one dies.
TEST_F(HostWaitableTest, TraceCallbackOnThePollersThreadMayStartAWait) {
  const auto channel = client.create_channel("channel", 8, host, {.slots = 1});
  auto consumer = fork_process([&] {
    const auto idle = channel.consumer();
    wait_to_be_killed();
  });
  in_process([&] {
    const auto producer = channel.producer();
    producer.wait_for_consumers(1, kLongTimeout);
    producer.acquire(host).publish(host, 8);
    const Pollable room(producer);
    const auto other = client.create_counter();
    const Signal started;
    const auto tracing = on_trace([&, test = std::this_thread::get_id()](const TraceEntry& entry) {
      if (entry.action != TraceAction::destroy || std::this_thread::get_id() == test) return;
      const Pollable nested(other);
      started.raise();
    });
    consumer.signal(SIGKILL);
    started.await();
    EXPECT_TRUE(fires(room));
  });
}

TEST_F(HostWaitableTest, ClosingTheEventFiresItsWaitsAndGivesItsHolderEntryBack) {
  auto event = client.create_counter();
  const Waitable waitable(event);
  const Pollable pollable(waitable);
  event.close();
  ASSERT_TRUE(fires(pollable));
  EXPECT_THROW(static_cast<void>(waitable.query()), Closed);
  wait_until("the close", [&] { return daemon.openings() == 0; });
}

TEST_F(HostWaitableTest, WaitsGoOnWithoutTheDaemonAndStillLearnOfADeath) {
  const auto event = client.create_counter();
  const Signal go;
  auto recorder = fork_process([&] {
    event.record(host);
    go.await();
    event.record(host);
    wait_to_be_killed();
  });
  event.synchronize(kLongTimeout);
  const Pollable second({event, Ticket{2}});
  const Pollable third({event, Ticket{3}});
  daemon.kill();
  go.raise();
  ASSERT_TRUE(fires(second));
  EXPECT_TRUE(event.query(Ticket{2}));
  EXPECT_TRUE(stays_quiet(third));
  recorder.kill();
  ASSERT_TRUE(fires(third));
  EXPECT_THROW(static_cast<void>(event.query(Ticket{3})), PeerLost);
}

TEST_F(HostWaitableTest, WithoutTheDaemonAHolderThatOnlyPollsMayStillRecord) {
  const auto event = client.create_counter();
  auto waiter = fork_process([&] { event.synchronize(Ticket{1}, kLongTimeout); });
  const Pollable pollable(event);
  daemon.await_sleepers(2);
  daemon.kill();
  EXPECT_FALSE(is_readable(pollable, 200ms));
  event.record(host);
  waiter.expect_success();
}

TEST_F(HostWaitableTest, AThousandWaitsShareOneThreadAndEachFiresOnceForItsOwnEvent) {
  std::vector<SharedEvent> events;
  std::generate_n(std::back_inserter(events), 1000, [&] { return client.create_counter(); });
  std::vector<std::atomic<int>> calls(events.size());
  std::vector<Subscription> subscriptions(events.size());
  const auto before = thread_count();
  for (std::size_t i = 0; i < events.size(); ++i)
    subscriptions[i] = Waitable(events[i]).on_ready([&, i] { ++calls[i]; });
  EXPECT_EQ(thread_count(), before + 1);
  subscriptions[0].cancel();
  for (std::size_t i = 0; i < events.size(); i += 2) events[i].record(host);
  wait_until("the calls", [&] { return std::count(calls.begin(), calls.end(), 1) == 499; });
  for (std::size_t i = 0; i < events.size(); ++i) EXPECT_EQ(calls[i], i != 0 && i % 2 == 0 ? 1 : 0) << i;
  subscriptions.clear();
  wait_until("the idle thread to end", [&] { return thread_count() == before; });
}

// The thread goes through its waits oldest first, and so would reach the newest last.
TEST_F(HostWaitableTest, AWakeUpDoesNotQueueBehindTheLookAtThousandsOfOthers) {
  const auto crowded = client.create_counter();
  const auto urgent = client.create_counter();
  constexpr int crowd = 5000;
  std::atomic<int> calls = 0;
  std::atomic<int> calls_before_urgent = 0;
  std::vector<Subscription> subscriptions;
  std::generate_n(std::back_inserter(subscriptions), crowd, [&] {
    return Waitable(crowded).on_ready([&] {
      if (++calls == 2) urgent.record(host);
    });
  });
  const auto last = Waitable(urgent).on_ready([&] { calls_before_urgent = calls.load(); });
  crowded.record(host);
  wait_until("the calls", [&] { return calls == crowd && calls_before_urgent != 0; });
  EXPECT_LT(calls_before_urgent, crowd / 2);
}

TEST_F(HostWaitableTest, CallbackCancelsOthersThatBecameReadyWithIt) {
  const auto event = client.create_counter();
  const auto afterwards = client.create_counter();
  std::atomic<int> calls = 0;
  std::array<Subscription, 4> subscriptions;
  for (Subscription& subscription : subscriptions) {
    subscription = Waitable(event).on_ready([&] {
      if (++calls == 2) subscriptions = {};  // the first may be called before the others are looked at
    });
  }
  event.record(host);
  wait_until("the calls", [&] { return calls >= 2; });
  const Pollable later_round(afterwards);
  afterwards.record(host);
  ASSERT_TRUE(fires(later_round));
  EXPECT_EQ(calls, 2);
}

// A lost wake-up is made up for after a second, so enough of them would run into the watchdog.
TEST_F(HostWaitableTest, RoundTripsBetweenPollersLoseNoWakeUp) {
  const std::array events{client.create_counter(), client.create_counter()};
  const auto play = [&](std::size_t side) {
    Pollable turn(events.at(1 - side));
    for (Ticket round{1}; round <= Ticket{5000}; round = round.next()) {
      if (side == 0) events[0].record(host);
      turn.reset({events.at(1 - side), round});
      ASSERT_TRUE(fires(turn));
      ASSERT_TRUE(events.at(1 - side).query(round));
      if (side == 1) events[1].record(host);
    }
  };
  auto other = fork_process([&] { play(1); });
  play(0);
  other.expect_success();
}

TEST_F(HostWaitableTest, WaitAnyGivesTheFirstThatIsReadyEvenAcrossDaemons) {
  const Daemon second_daemon;
  const auto here = client.create_counter("here");
  const auto there = second_daemon.connect().create_counter("there");
  const auto channel = client.create_channel("channel", 8, host);
  const auto consumer = channel.consumer();
  auto producer = channel.producer();
  const std::array<Waitable, 3> all{{{here, Ticket{1}}, {there, Ticket{1}}, consumer}};
  EXPECT_THAT([&] { wait_any(all, 5ms); },
              fails_with<TimeoutError>("any of 3", "ticket 1 of event \"here\""));

  const auto wakes_for = [&](const std::function<void()>& change) {
    auto index = std::async(std::launch::async, [&] { return wait_any(all, kLongTimeout); });
    daemon.await_sleepers(2);
    change();
    return index.get();
  };
  EXPECT_EQ(wakes_for([&] { producer.acquire(host).publish(host, 8); }), 2);
  EXPECT_TRUE(consumer.try_receive(host));
  EXPECT_EQ(wakes_for([&] { there.record(host); }), 1);
  here.record(host);
  EXPECT_EQ(wait_any(all, 0s), 0);

  producer.close();
  EXPECT_EQ(wait_any({{here, Ticket{2}}, consumer}, kLongTimeout), 1);
  EXPECT_THROW(wait_any({}), InvalidArgument);
}

TEST_F(HostWaitableTest, WaitsStayWithTheParentOfAFork) {
  const auto event = client.create_counter();
  const Waitable waitable(event);
  std::optional<Pollable> pollable(waitable);
  in_process([&] {
    EXPECT_THAT([&] { return waitable.query(); }, fails_with<Closed>("fork"));
    EXPECT_THAT([&] { pollable->reset(); }, fails_with<Closed>("fork"));
    pollable.reset();
    const Pollable own(event);
    event.record(host);
    EXPECT_TRUE(fires(own));
  });
  EXPECT_TRUE(fires(*pollable));
}

TEST_F(HostWaitableTest, StopTokenCancelsEveryKindOfWaitAndLeavesItUsable) {
  const auto event = client.create_counter("event");
  const auto channel = client.create_channel("channel", 8, host, {.slots = 1});
  const auto consumer = channel.consumer();
  const auto producer = channel.producer();
  const auto cancel = [&](int sleepers, const std::function<void()>& wait) {
    const std::jthread waiter([&](const std::stop_token& stop) {
      const InterruptScope scope(stop);
      EXPECT_THROW(wait(), Cancelled);
    });
    daemon.await_sleepers(sleepers);
  };
  cancel(1, [&] { event.synchronize(); });
  cancel(1, [&] { wait_any({event}); });
  cancel(1, [&] { static_cast<void>(consumer.receive(host)); });
  cancel(1, [&] { channel.synchronize(Ticket{1}); });
  cancel(1, [&] { producer.wait_for_consumers(2); });
  cancel(0, [&] { static_cast<void>(client.open_event("missing", Timeout{})); });
  producer.acquire(host).publish(host, 8);
  cancel(1, [&] { static_cast<void>(producer.acquire(host)); });

  const std::stop_source stopped;
  stopped.request_stop();
  const InterruptScope scope(stopped.get_token());
  EXPECT_EQ(consumer.receive(host).ticket(), Ticket{1});
  EXPECT_NO_THROW(event.synchronize(event.record(host)));
}

}  // namespace
}  // namespace cuev::test
