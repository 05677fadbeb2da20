// The time between two tickets. These bracket it, and so hold however slow the machine is.
#include <thread>

#include "tests/harness/fixtures.hpp"

namespace cuev::test {
namespace {

using support::Clock;

constexpr SharedEventOptions kTimed{.timing = true};

using TimingTest = ModeTest;
CUEV_IN_EVERY_MODE(TimingTest);

TEST_P(TimingTest, AThirdProcessTimesRecordsOfTwoOthers) {
  const auto first = create("first", kTimed);
  const auto second = create("second", kTimed);
  const Signal gate;
  auto late = fork_process([&] {
    TestStream stream = make_stream();
    stream.record(second);  // loading the kernel would wait for the gate
    stream.hold_until(gate);
    stream.record(second);
    stream.finish();
  });
  const auto before = Clock::now();
  in_process([&] { make_stream().record(first); });
  if (on_gpu()) wait_until("the record", [&] { return second.issued() == Ticket{2}; });
  std::this_thread::sleep_for(30ms);  // the time that is measured
  gate.raise();
  second.synchronize(Ticket{2}, kLongTimeout);
  const Elapsed most = Clock::now() - before;

  const auto reader = client.open_event("first");
  EXPECT_TRUE(reader.timing());
  const Elapsed elapsed = reader.elapsed_time(Ticket{1}, second, Ticket{2});
  EXPECT_GE(elapsed, 29ms);
  EXPECT_LE(elapsed, most + 1ms);
  EXPECT_EQ(second.elapsed_time(Ticket{2}, first, Ticket{1}), -elapsed);
  EXPECT_FALSE(driver::started());
  late.expect_success();
}

TEST_P(TimingTest, OnlyTheNewestRecordsKeepTheirTimes) {
  const auto event = create("event", kTimed);
  in_process([&] {
    const TestStream stream = make_stream();
    for (int i = 0; i < 1030; ++i) stream.record(event);
    stream.finish();
  });
  EXPECT_THAT([&] { return event.elapsed_time(Ticket{6}, Ticket{1030}); },
              fails_with<TicketTooOld>("ticket 6", "1024"));
  for (Ticket ticket{7}; ticket < Ticket{1030}; ticket = ticket.next())
    ASSERT_GE(event.elapsed_time(ticket, ticket.next()), 0ms);
  EXPECT_GT(event.elapsed_time(Ticket{7}, Ticket{1030}), 0ms);
}

using StreamTimingTest = ModeTest;
CUEV_ON_STREAMS(StreamTimingTest);

TEST_P(StreamTimingTest, LiesBetweenTheTimesOfLocalEventsAroundIt) {
  const auto event = create("event", kTimed);
  in_process([&] {
    TestStream stream(0);
    const Signal gate;
    const auto mark = [&] {
      Event local({.timing = true});
      local.record(stream.get());
      return local;
    };
    const Event outer_start = mark();
    const Ticket start = stream.record(event);
    const Event inner_start = mark();
    inner_start.synchronize(kLongTimeout);
    stream.hold_until(gate);
    const Event inner_end = mark();
    const Ticket end = stream.record(event);
    const Event outer_end = mark();
    EXPECT_TRUE(stream.is_held_up());
    EXPECT_THAT([&] { return event.elapsed_time(start, end); }, fails_with<NotComplete>("ticket 2"));
    gate.raise();
    stream.finish();
    constexpr auto resolution = 5us;
    EXPECT_GE(event.elapsed_time(start, end), inner_end - inner_start - resolution);
    EXPECT_LE(event.elapsed_time(start, end), outer_end - outer_start + resolution);
  });
}

using HostTimingTest = DaemonTest;

TEST_F(HostTimingTest, SaysWhyThereIsNoTime) {
  const auto plain = client.create_counter("plain");
  auto timed = client.create_counter("timed", kTimed);
  const Ticket one = timed.record(host);
  plain.record(host);
  EXPECT_FALSE(plain.timing());
  EXPECT_THAT([&] { return timed.elapsed_time(one, plain, one); }, fails_with<TimingDisabled>("\"plain\""));
  EXPECT_THAT([&] { return timed.elapsed_time(one, Ticket{2}); }, fails_with<NotRecorded>("ticket 2"));
  EXPECT_THROW(static_cast<void>(timed.elapsed_time(Ticket{0}, one)), NotRecorded);
  EXPECT_THAT([&] { return client.create_counter("plain", {.exist_ok = true, .timing = true}); },
              fails_with<AlreadyExists>("without timing"));
  EXPECT_TRUE(client.create_counter("timed", {.exist_ok = true}).timing());
  timed.close();
  EXPECT_THROW(static_cast<void>(timed.elapsed_time(one, one)), Closed);
}

TEST_F(HostTimingTest, StampsAreGivenBackWithTheEvent) {
  const auto counts = [&] { return std::pair(descriptors_of(daemon.pid()), descriptors_of(::getpid())); };
  const auto before = counts();
  for (int i = 0; i < 20; ++i) client.create_counter({}, kTimed).record(host);
  wait_until("the descriptors",
             [&] { return counts().first <= before.first && counts().second <= before.second; });
}

using CudaTimingTest = CudaTest;

TEST_F(CudaTimingTest, RefusesTimesFromDifferentClocks) {
  const auto event = client.create_counter("event", kTimed);
  const Ticket on_host = event.record(host);
  const int gpus = std::min(Device::count(), 2);
  for (int gpu = 0; gpu < gpus; ++gpu) in_process([&] { TestStream(gpu).record(event); });
  for (Ticket ticket = on_host; ticket < event.completed(); ticket = ticket.next())
    EXPECT_THAT([&] { return event.elapsed_time(ticket, ticket.next()); },
                fails_with<InvalidArgument>("clocks differ"));
  EXPECT_EQ(event.completed().value(), 1 + gpus);
}

}  // namespace
}  // namespace cuev::test
