// What happens when a process closes, exits or dies.
#include <csignal>
#include <future>
#include <thread>

#include "support/text.hpp"
#include "tests/harness/fixtures.hpp"

namespace cuev::test {
namespace {

class DepartureTest : public ModeTest {
 protected:
  // A recorder that completes one ticket and then does nothing.
  Child idle_recorder(const SharedEvent& event) {
    const Signal recorded;
    auto recorder = fork_process([&] {
      const auto stream = make_stream();
      stream.record(event);
      stream.finish();
      recorded.raise();
      wait_to_be_killed();
    });
    recorded.await();
    return recorder;
  }

  void record_and_close(const std::string& name) {
    in_process([&] { make_stream().record(client.open_event(name)); });
  }
};
CUEV_IN_EVERY_MODE(DepartureTest);

TEST_P(DepartureTest, LastRecorderClosingEndsLaterWaitsUntilANewOneComes) {
  const auto event = create("event");
  auto waiter = fork_process([&] {
    EXPECT_THAT([&] { event.synchronize(Ticket{2}, kLongTimeout); },
                fails_with<Closed>("ticket 2 ", "closed"));
  });
  daemon.await_sleepers(1);
  record_and_close("event");
  waiter.expect_success();
  EXPECT_TRUE(event.query(Ticket{1}));
  EXPECT_THROW(static_cast<void>(event.query(Ticket{2})), Closed);

  const auto recorder = idle_recorder(event);
  EXPECT_EQ(event.completed(), Ticket{2});
  EXPECT_FALSE(event.query(Ticket{3}));
}

TEST_P(DepartureTest, LastRecorderDyingIdleEndsLaterWaitsUntilANewOneComes) {
  const auto event = create("event");
  auto recorder = idle_recorder(event);
  recorder.kill();
  EXPECT_THAT(
      [&] { event.synchronize(Ticket{2}, kLongTimeout); },
      fails_with<PeerLost>("ticket 2 ", "\"event\"", "pid " + std::to_string(recorder.pid()), "cuev-tests"));
  EXPECT_TRUE(event.query(Ticket{1}));

  const auto successor = idle_recorder(event);
  EXPECT_EQ(event.completed(), Ticket{2});
}

TEST_P(DepartureTest, AnotherRecorderKeepsTheEventOpen) {
  const auto event = create("event", {.recorder = true});
  idle_recorder(event).kill();
  wait_until("the death to be noticed", [&] { return daemon.openings() == 1; });
  EXPECT_FALSE(event.query(Ticket{2}));
}

TEST_P(DepartureTest, KeptEventGivesPeerLostButNeverClosed) {
  const auto event = create("event", {.keep = true});
  record_and_close("event");
  wait_until("the close", [&] { return daemon.openings() == 1; });
  EXPECT_FALSE(event.query(Ticket{2}));
  idle_recorder(event).kill();
  EXPECT_THROW(event.synchronize(Ticket{3}, kLongTimeout), PeerLost);
}

TEST_P(DepartureTest, NormalExitWhileAnotherThreadRecordsBreaksNothing) {
  for (int round = 0; round < (on_gpu() ? 3 : 200); ++round) {
    const auto event = create({});
    in_process([&] {
      std::thread([&] {
        const auto stream = make_stream();
        for (;;) stream.record(event);
      }).detach();
      event.synchronize(Ticket{100}, kLongTimeout);
      exit_now();
    });
    ASSERT_THROW(event.synchronize(Ticket{UINT64_MAX}, kLongTimeout), Closed);
  }
}

using HostDepartureTest = DaemonTest;

TEST_F(HostDepartureTest, StaticDestructorCanStillRecordAndJoinARecorder) {
  const auto event = client.create_counter("event");
  in_process([&] {
    static const std::jthread recorder([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) event.record(host);
      event.record(host);
    });
    event.synchronize(Ticket{1}, kLongTimeout);
  });
  EXPECT_THROW(event.synchronize(Ticket{UINT64_MAX}, kLongTimeout), Closed);
}

TEST_F(HostDepartureTest, KeepDecidesClosedEvenAfterTheRecorderHasLeft) {
  const auto event = client.create_counter("event");
  client.open_event("event").record(host);
  EXPECT_THROW(event.synchronize(Ticket{2}, kLongTimeout), Closed);
  EXPECT_FALSE(client.create_counter("event", {.keep = true, .exist_ok = true}).query(Ticket{2}));
  client.remove("event");
  EXPECT_THROW(static_cast<void>(event.query(Ticket{2})), Closed);
}

TEST_F(HostDepartureTest, DeclaredRecorderIsMissedBeforeItsFirstRecord) {
  const auto event = client.create_counter("event");
  auto recorder = fork_process([&] {
    const auto same = client.open_event("event", {.recorder = true});
    wait_to_be_killed();
  });
  wait_until("the open", [&] { return daemon.openings() == 2; });
  recorder.kill();
  EXPECT_THROW(event.synchronize(kLongTimeout), PeerLost);
}

TEST_F(HostDepartureTest, NobodyNoticesAWaiterDying) {
  const auto event = client.create_counter("event");
  auto waiter = fork_process([&] { event.synchronize(); });
  daemon.await_sleepers(1);
  waiter.kill();
  wait_until("the death to be noticed", [&] { return daemon.openings() == 1; });
  EXPECT_FALSE(event.query());
  EXPECT_EQ(event.record(host), Ticket{1});
}

TEST_F(HostDepartureTest, StoppedRecorderIsAlive) {
  const auto event = client.create_counter("event");
  auto recorder = fork_process([&] {
    event.record(host);
    std::raise(SIGSTOP);
    event.record(host);
  });
  await_stopped(recorder.pid());
  EXPECT_THROW(event.synchronize(Ticket{2}, 200ms), TimeoutError);
  recorder.signal(SIGCONT);
  event.synchronize(Ticket{2}, kLongTimeout);
  recorder.expect_success();
}

// CUEV_TEST_STOP_SECONDS makes the stop as long as wanted, such as longer than every timeout in cuev.
TEST_P(DepartureTest, StoppedClientLosesNothingAndHoldsUpOnlyItsOwnChannel) {
  const auto seconds =
      static_cast<unsigned>(std::stoul("0" + support::environment("CUEV_TEST_STOP_SECONDS")));
  ::alarm(seconds + 180);
  const auto event = create("event");
  const auto channel = client.create_channel("channel", 8, host, {.slots = 1});
  const auto producer = channel.producer();
  producer.acquire(host).publish(host, 8);
  auto sleeper = fork_process([&] {
    const TestStream stream = make_stream();
    const auto consumer = channel.consumer();
    const auto own = client.create_counter("own");
    stream.record(event);
    static_cast<void>(client.open_event("later", Timeout{}));
    EXPECT_EQ(consumer.receive(host, kLongTimeout).ticket(), Ticket{1});
    stream.record(event);
    event.synchronize(Ticket{3}, kLongTimeout);
  });
  event.synchronize(Ticket{1}, kLongTimeout);
  sleeper.signal(SIGSTOP);
  await_stopped(sleeper.pid());
  const auto later = client.create_counter("later");
  const support::Deadline stop{std::chrono::seconds(seconds)};
  do {
    EXPECT_NO_THROW(client.open_event("own", 0s).close());
    ASSERT_THROW(event.synchronize(Ticket{2}, 100ms), TimeoutError);
    ASSERT_THROW(static_cast<void>(producer.acquire(host, 100ms)), TimeoutError);
  } while (!stop.passed());
  sleeper.signal(SIGCONT);
  event.synchronize(Ticket{2}, kLongTimeout);
  EXPECT_NO_THROW(static_cast<void>(producer.acquire(host, kLongTimeout)));
  in_process([&] { make_stream().record(event); });
  sleeper.expect_success();
}

TEST_F(HostDepartureTest, RecorderThatExecsIsGone) {
  const auto event = client.create_counter("event");
  auto recorder = fork_process([&] {
    event.record(host);
    ::execlp("sleep", "sleep", "600", nullptr);
  });
  EXPECT_THROW(event.synchronize(Ticket{2}, kLongTimeout), PeerLost);
  EXPECT_EQ(recorder.wait(support::Deadline(0s)), std::nullopt);
}

// `_Fork` runs no fork handlers, so the child keeps the parent's socket open.
TEST_F(HostDepartureTest, ChildDoesNotKeepItsParentAlive) {
  for (const auto fork_function : {::fork, ::_Fork}) {
    const auto event = client.create_counter();
    const Shared<std::atomic<pid_t>> grandchild;
    auto recorder = fork_process([&] {
      event.record(host);
      if (const pid_t pid = fork_function(); pid != 0) *grandchild = pid;
      ::alarm(120);
      wait_to_be_killed();
    });
    wait_until("the fork", [&] { return *grandchild != 0; });
    recorder.kill();
    EXPECT_THROW(event.synchronize(Ticket{2}, kLongTimeout), PeerLost);
    end_adopted(*grandchild, SIGKILL);
  }
}

// Most of these kills land inside `record`.
TEST_F(HostDepartureTest, RecorderKilledAtAnyMomentNeverHangsAWaiter) {
  for (int round = 0; round < 50; ++round) {
    const auto event = client.create_counter();
    auto recorder = fork_process([&] {
      for (;;) event.record(host);
    });
    const Ticket seen = event.wait_next(Ticket{100}, kLongTimeout);
    recorder.kill();
    EXPECT_THROW(event.synchronize(Ticket{UINT64_MAX}, kLongTimeout), PeerLost);
    EXPECT_GE(event.completed(), seen);
    EXPECT_LE(event.issued().value() - event.completed().value(), 1);
    EXPECT_THROW(static_cast<void>(event.query(event.completed().next())), PeerLost);
  }
}

class PendingRecordTest : public ModeTest {
 protected:
  // Completes ticket 1, and leaves ticket 2 pending until `gate`.
  Child pending_recorder(const SharedEvent& event, const std::function<void()>& then = wait_to_be_killed) {
    const Signal recorded;
    auto recorder = fork_process([&] {
      auto stream = make_stream();
      stream.record(event);
      stream.finish();
      stream.hold_until(gate);
      stream.record(event);
      recorded.raise();
      then();
    });
    recorded.await();
    return recorder;
  }

  Signal gate;
};
CUEV_ON_STREAMS(PendingRecordTest);

TEST_P(PendingRecordTest, KilledRecorderBreaksTheEventForGood) {
  const auto event = create("event");
  auto recorder = pending_recorder(event);
  auto waiter = fork_process([&] {
    EXPECT_THAT([&] { event.synchronize(Ticket{2}, kLongTimeout); },
                fails_with<PeerLost>("ticket 2 ", "\"event\"", "pid " + std::to_string(recorder.pid()),
                                     "cuev-tests", "broken"));
  });
  daemon.await_sleepers(1);
  recorder.kill();
  waiter.expect_success();

  EXPECT_TRUE(event.query(Ticket{1}));
  EXPECT_EQ(event.completed(), Ticket{1});
  EXPECT_THROW(static_cast<void>(event.query()), PeerLost);
  const auto fresh = create("event");
  in_process([&] {
    const auto stream = make_stream();
    EXPECT_THROW(stream.record(event), PeerLost);
    EXPECT_THROW(stream.block(event, Ticket{2}), PeerLost);
    stream.block(event, Ticket{1});
    fresh.synchronize(stream.record(fresh), kLongTimeout);
  });
}

TEST_P(PendingRecordTest, NormalExitWaitsForThePendingRecord) {
  const auto event = create("event");
  auto recorder = pending_recorder(event, exit_now);
  EXPECT_THROW(event.synchronize(Ticket{2}, 300ms), TimeoutError);
  gate.raise();
  event.synchronize(Ticket{2}, kLongTimeout);
  recorder.expect_success();
  EXPECT_THROW(event.synchronize(Ticket{3}, kLongTimeout), Closed);
}

TEST_P(PendingRecordTest, NormalExitGivesUpOnARecordThatNeverCompletes) {
  const auto event = create("event");
  auto recorder = pending_recorder(event, exit_now);
  EXPECT_THROW(event.synchronize(Ticket{2}, kLongTimeout), PeerLost);
  recorder.expect_success();
}

TEST_P(PendingRecordTest, BlockedStreamIsReleasedOnACounterAndItsProcessIsTold) {
  const auto event = create("event");
  auto recorder = pending_recorder(event);
  const Signal blocked;
  auto waiter = fork_process([&] {
    const auto stream = make_stream();
    const auto told = std::make_shared<std::promise<std::string>>();
    const auto subscription = event.on_broken([told](const Error& error) { told->set_value(error.what()); });
    auto cancelled =
        event.on_broken([](const Error& /*error*/) { ADD_FAILURE() << "a cancelled callback ran"; });
    cancelled.cancel();
    auto pinned = client.create_buffer({}, 4096, host);
    pinned.pin();
    stream.block(event, Ticket{2});
    EXPECT_TRUE(stream.is_held_up());
    pinned.close();  // unpinning now blocks behind the stream, and must not hold up the callback
    blocked.raise();

    EXPECT_THAT(told->get_future().get(), testing::HasSubstr("ticket 2 "));
    if (GetParam() == Mode::Counter) stream.finish();
    EXPECT_EQ(stream.is_held_up(), GetParam() == Mode::Ipc);
    ::_exit(HasFailure() ? 1 : 0);
  });
  blocked.await();
  recorder.kill();
  waiter.expect_success();
}

TEST_P(PendingRecordTest, LateSubscriberIsToldAndCanReplaceTheEventFromItsCallback) {
  const auto event = create("event");
  pending_recorder(event).kill();
  EXPECT_THROW(event.synchronize(kLongTimeout), PeerLost);
  const auto fresh = std::make_shared<std::promise<SharedEvent>>();
  const auto subscription =
      event.on_broken([this, fresh](const PeerLost& /*error*/) { fresh->set_value(create("event")); });
  EXPECT_EQ(fresh->get_future().get().issued(), Ticket{0});
}

}  // namespace
}  // namespace cuev::test
