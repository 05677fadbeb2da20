// What becomes of the work behind a stream wait whose recorder dies, and of the process that queued it.
#include <fcntl.h>

#include <csignal>
#include <future>
#include <sstream>

#include "proto/event_state.hpp"
#include "support/format.hpp"
#include "tests/harness/fixtures.hpp"
#include "tests/harness/messages.hpp"

namespace cuev::test {
namespace {

using testing::HasSubstr;

bool is_broken(const SharedEvent& event) {
  try {
    static_cast<void>(event.query(event.issued()));
    return false;
  } catch (const PeerLost&) {
    return true;
  } catch (const DaemonLost&) {  // of an `ipc` event, until the death is seen
    return false;
  }
}

void await_break(const SharedEvent& event) {
  wait_until("the break", [&] { return is_broken(event); });
}

class BrokenWaitTest : public ModeTest {
 protected:
  static bool on_counters() { return GetParam() == Mode::Counter; }

  // It completes `good` tickets, and never the next.
  static Child fork_doomed_recorder(const SharedEvent& event, std::uint64_t good = 0) {
    auto recorder = fork_process([&] {
      TestStream stream(0);
      for (std::uint64_t made = 0; made < good; ++made) event.synchronize(stream.record(event), kLongTimeout);
      stream.hold_until(Signal());
      stream.record(event);
      wait_to_be_killed();
    });
    wait_until("the pending record", [&] { return event.issued() == Ticket{good + 1}; });
    return recorder;
  }

  static Child fork_doomed_producer(const Channel& channel) {
    auto producer = fork_process([&] {
      TestStream stream(0);
      const auto end = channel.producer();
      Slot slot = end.acquire(stream.where());
      stream.hold_until(Signal());
      fill_and_publish(stream, slot, 1);
      wait_to_be_killed();
    });
    wait_until("the pending message", [&] { return channel.published() == Ticket{1}; });
    return producer;
  }

  // It queues a wait and some work, and then only waits for its stream.
  Child fork_untold_waiter(const std::function<void(TestStream&)>& queue_wait) {
    const Signal queued;
    auto waiter = fork_process([&] {
      ::dup2(::open(log().c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600), STDERR_FILENO);
      TestStream& stream = lasting_stream();
      const CUdeviceptr word = TestStream::reach(untold_work);
      queue_wait(stream);
      stream.raise(word);
      queued.raise();
      driver::cuda().stream_synchronize(stream.get());
    });
    queued.await();
    return waiter;
  }

  void expect_ended(Child& waiter, const std::string& awaited, pid_t dead) {
    EXPECT_EQ(waiter.wait(support::Deadline(kLongTimeout)), peer_lost_exit_status);
    EXPECT_FALSE(untold_work.raised());
    const std::string message = read_file(log());
    EXPECT_THAT(message,
                testing::AllOf(HasSubstr(awaited), HasSubstr(support::format("pid {} (cuev-tests)", dead)),
                               HasSubstr("catch PeerLost"), HasSubstr("on_broken")));
    EXPECT_EQ(std::ranges::count(message, '\n'), 1);
  }

  // Of four waiters one asks, one has a callback, one is stopped, and one is never told.
  void check_each_waiter_by_itself(bool daemon_dies) {
    const auto event = create("ready");
    auto recorder = fork_doomed_recorder(event, 1);
    const pid_t dead = recorder.pid();
    const Signal over;
    const Signal resumed;
    const auto fork_waiter = [&](const Signal& done, const std::function<void()>& be_told) {
      const Signal queued;
      auto waiter = fork_process([&] {
        TestStream& stream = lasting_stream();
        stream.block(event, Ticket{2});
        queued.raise();
        be_told();
        if (on_counters()) stream.finish();
        done.raise();
        over.await();
        exit_now();
      });
      queued.await();
      return waiter;
    };
    const auto ask = [&] { await_break(event); };
    const std::array<Signal, 3> done;
    auto asking = fork_waiter(done[0], ask);
    auto subscriber = fork_waiter(done[1], [&] {
      const Signal called;
      const auto subscription = event.on_broken([&](const PeerLost& /*error*/) { called.raise(); });
      called.await();
    });
    auto stopped = fork_waiter(done[2], [&] {
      resumed.await();
      ask();
    });
    auto untold = fork_untold_waiter([&](TestStream& stream) { stream.block(event, Ticket{2}); });
    stopped.signal(SIGSTOP);
    await_stopped(stopped.pid());
    untold.signal(SIGSTOP);
    await_stopped(untold.pid());

    if (daemon_dies) daemon.kill();
    recorder.kill();
    done[0].await();
    done[1].await();
    untold.signal(SIGCONT);
    expect_ended(untold, "ticket 2 of event \"ready\"", dead);

    // The others have now had longer than it had.
    stopped.signal(SIGCONT);
    resumed.raise();
    done[2].await();
    over.raise();
    for (Child* waiter : {&asking, &subscriber, &stopped}) waiter->expect_success();
  }

  [[nodiscard]] std::string log() const { return daemon.folder() / "waiter.log"; }

  Signal untold_work;
};
CUEV_ON_STREAMS(BrokenWaitTest);

TEST_P(BrokenWaitTest, OnlyAWaiterThatCannotBeToldIsEndedAndItDelaysNobody) {
  check_each_waiter_by_itself(false);
}

TEST_P(BrokenWaitTest, EvenWithNoDaemon) { check_each_waiter_by_itself(true); }

TEST_P(BrokenWaitTest, AConsumerThatCannotBeToldIsEndedAndWhatItPassedOnIsBroken) {
  const auto channel = create_channel(2);
  const auto onward = client.create_channel("onward", 8, Device::ordinal(0));
  auto producer = fork_doomed_producer(channel);
  const pid_t dead = producer.pid();
  auto untold = fork_untold_waiter([&](TestStream& stream) {
    Slot slot = make_leaked<Producer>(onward.producer()).acquire(stream.where());
    queue_receive(stream, make_leaked<Consumer>(channel.consumer()));
    fill_and_publish(stream, slot, 1);
  });
  producer.kill();
  EXPECT_THAT([&] { onward.synchronize(Ticket{1}, kLongTimeout); },
              fails_with<PeerLost>("\"onward\"", support::format("was waiting for pid {}", dead)));
  expect_ended(untold, "message 1 of channel \"channel\"", dead);
}

class RelayTest : public BrokenWaitTest {
 protected:
  // A records for B, B for C, and C for this process. B learns of A's death first, and lets its work run.
  void check(bool daemon_dies) {
    const auto first = create("first");
    const auto second = client.create_counter("second");
    const auto third = client.create_counter("third");
    const auto unrelated = client.create_counter("unrelated");
    auto source = fork_doomed_recorder(first, 1);
    const std::string blame = support::format("was waiting for pid {}", source.pid());
    const auto fork_relay = [&](const SharedEvent& from, const SharedEvent& to) {
      return fork_process([&] {
        TestStream& stream = lasting_stream();
        if (&from == &first) unrelated.synchronize(stream.record(unrelated), kLongTimeout);
        to.synchronize(stream.record(to), kLongTimeout);
        stream.block(from, Ticket{2});
        stream.record(to);
        await_break(from);
        if (on_counters()) stream.finish();
        exit_now();
      });
    };
    auto relay = fork_relay(first, second);
    auto next_relay = fork_relay(second, third);
    wait_until("the last record", [&] { return third.issued() == Ticket{2}; });
    if (daemon_dies) daemon.kill();
    source.kill();
    relay.expect_success();
    next_relay.expect_success();
    for (const SharedEvent* event : {&second, &third}) {
      EXPECT_THAT([&] { event->synchronize(Ticket{2}, kLongTimeout); }, fails_with<PeerLost>(blame));
      EXPECT_TRUE(event->query(Ticket{1}));
    }
    EXPECT_FALSE(is_broken(unrelated));
  }
};
CUEV_ON_STREAMS(RelayTest);

TEST_P(RelayTest, EveryoneDownstreamLearnsWhoDiedAndEarlierTicketsStayGood) { check(false); }
TEST_P(RelayTest, EvenWithNoDaemon) { check(true); }

class CudaBrokenWaitTest : public CudaTest {
 protected:
  // Runs `waiter` once its stream waits for a record whose recorder has died, with `work` queued behind that.
  void after_the_break(
      const std::function<void(TestStream&)>& waiter,
      const std::function<void(TestStream&)>& before = [](TestStream& /*stream*/) {}) {
    const Signal never;
    const Signal queued;
    const Signal broken;
    auto recorder = fork_gated_recorder(event, never);
    auto process = fork_process([&] {
      TestStream stream(0);
      const CUdeviceptr word = TestStream::reach(work);
      before(stream);
      stream.block(event, Ticket{1});
      stream.raise(word);
      queued.raise();
      broken.await();
      waiter(stream);
    });
    queued.await();
    recorder.kill();
    await_break(event);
    broken.raise();
    process.expect_success();
  }

  SharedEvent event = client.create_counter("event");
  SharedEvent onward = client.create_counter("onward");
  Signal work;
};

TEST_F(CudaBrokenWaitTest, TheWorkRunsOnlyOnceACallHasThrown) {
  after_the_break([&](TestStream& stream) {
    EXPECT_TRUE(stream.is_held_up());
    EXPECT_FALSE(work.raised());
    EXPECT_THROW(static_cast<void>(event.query(Ticket{1})), PeerLost);
    stream.finish();
    EXPECT_TRUE(work.raised());
    onward.synchronize(stream.record(onward), kLongTimeout);  // what it does next is its own choice
  });
}

TEST_F(CudaBrokenWaitTest, TheWorkRunsOnlyOnceACallbackHasReturned) {
  after_the_break([&](TestStream& stream) {
    const Signal called;
    const Signal may_return;
    const auto subscription = event.on_broken([&](const PeerLost& /*error*/) {
      called.raise();
      may_return.await();
    });
    called.await();
    EXPECT_TRUE(stream.is_held_up());
    may_return.raise();
    stream.finish();
  });
}

TEST_F(CudaBrokenWaitTest, AThreadThatDoesNotKnowCannotPassItsResultOn) {
  after_the_break([&](TestStream& stream) {
    std::async(std::launch::async, [&] { EXPECT_TRUE(is_broken(event)); }).get();
    stream.finish();
    EXPECT_THAT([&] { stream.record(onward); }, fails_with<PeerLost>("\"event\""));
  });
  EXPECT_THAT([&] { onward.synchronize(Ticket{1}, kLongTimeout); }, fails_with<PeerLost>("was waiting for"));
}

TEST_F(CudaBrokenWaitTest, NorCanOneThatClosedTheEventBeforeAnotherWasTold) {
  after_the_break([&](TestStream& stream) {
    const auto same = client.open_event(event.share());
    event.close();
    std::async(std::launch::async, [&] { EXPECT_TRUE(is_broken(same)); }).get();
    stream.finish();
    EXPECT_THROW(stream.record(onward), PeerLost);
  });
}

TEST_F(CudaBrokenWaitTest, AThreadThatWaitsForSomethingElseIsToldThere) {
  after_the_break([&](TestStream& stream) {
    EXPECT_THAT([&] { onward.synchronize(Ticket{1}, kLongTimeout); }, fails_with<PeerLost>("\"event\""));
    stream.finish();
  });
}

TEST_F(CudaBrokenWaitTest, ARecordThatWasQueuedBeforeTheWaitStillCompletes) {
  const Signal gate;
  after_the_break(
      [&](TestStream& stream) {
        EXPECT_TRUE(is_broken(event));
        gate.raise();
        onward.synchronize(Ticket{1}, kLongTimeout);
        stream.finish();
      },
      [&](TestStream& stream) {
        stream.hold_until(gate);
        stream.record(onward);
      });
}

TEST_F(CudaBrokenWaitTest, ClosingTheEventTellsNobody) {
  after_the_break([&](TestStream& stream) {
    event.close();
    EXPECT_TRUE(stream.is_held_up());
    EXPECT_THAT([&] { onward.synchronize(Ticket{1}, kLongTimeout); }, fails_with<PeerLost>("\"event\""));
    stream.finish();
  });
}

TEST_F(CudaBrokenWaitTest, AWaitForAGoodTicketPassesEvenIfItsStreamGetsThereAfterTheBreak) {
  const Signal first_may_complete;
  const Signal reach_the_wait;
  const Signal queued;
  auto recorder = fork_process([&] {
    TestStream stream(0);
    stream.hold_until(first_may_complete);
    stream.record(event);
    stream.hold_until(Signal());
    stream.record(event);
    wait_to_be_killed();
  });
  auto waiter = fork_process([&] {
    TestStream stream(0);
    stream.hold_until(reach_the_wait);
    stream.block(event, Ticket{1});
    queued.raise();
    stream.finish();
  });
  queued.await();
  wait_until("both records", [&] { return event.issued() == Ticket{2}; });
  first_may_complete.raise();
  event.synchronize(Ticket{1}, kLongTimeout);
  recorder.kill();
  await_break(event);
  reach_the_wait.raise();
  waiter.expect_success();
}

TEST_F(CudaBrokenWaitTest, ABreakerThatIsStoppedHalfWayStrandsNoStream) {
  const Signal gate;
  auto recorder = fork_gated_recorder(event, gate);
  in_process([&] {
    const TestStream stream(0);
    stream.block(event, Ticket{1});
    daemon.table().status(0).status = static_cast<std::uint64_t>(proto::Health::broken);  // its first step
    await_break(event);
    stream.finish();
  });
  gate.raise();
  recorder.expect_success();
}

using DeadConsumerTest = BrokenWaitTest;
CUEV_ON_STREAMS(DeadConsumerTest);

TEST_P(DeadConsumerTest, CostsAProducerWhoseStreamWaitsForItsReleaseNothing) {
  const auto channel = create_channel(1);
  const Signal queued;
  const auto bystander = channel.consumer();
  auto doomed = fork_process([&] {
    TestStream stream(0);
    const auto consumer = channel.consumer();
    Message message = consumer.receive(stream.where(), kLongTimeout);
    stream.hold_until(Signal());
    message.release(stream.where());
    wait_to_be_killed();
  });
  auto writer = fork_process([&] {
    TestStream stream(0);
    const auto producer = channel.producer();
    producer.wait_for_consumers(2, kLongTimeout);
    send(stream, producer, 1);
    send(stream, producer, 2);
    EXPECT_TRUE(stream.is_held_up());
    queued.raise();
    stream.finish();  // with no call that could tell it anything
  });
  EXPECT_EQ(metadata_of(bystander.receive(host, kLongTimeout)), 1);
  queued.await();
  doomed.kill();
  writer.expect_success();
  EXPECT_EQ(metadata_of(bystander.receive(host, kLongTimeout)), 2);
}

TEST_F(CudaBrokenWaitTest, AnExitThatWaitsForAStuckStreamEndsWithItsOwnStatus) {
  const auto ipc = client.create_event({}, Device::ordinal(0));
  const Signal never;
  const Signal queued;
  auto recorder = fork_gated_recorder(ipc, never);
  auto waiter = fork_process([&] {
    lasting_stream().block(ipc, Ticket{1});
    EXPECT_EQ(std::atexit([] { driver::cuda().ctx_synchronize.unchecked(); }), 0);  // as a `cudaFree` would
    queued.raise();
    await_break(ipc);
    std::exit(3);
  });
  queued.await();
  recorder.kill();
  EXPECT_EQ(waiter.wait(support::Deadline(kLongTimeout)), 3);
}

using SimulatedStuckStreamTest = CudaTest;

TEST_F(SimulatedStuckStreamTest, StopsNoUnmappingOnOtherGpusOrOnTheHost) {
  const auto event = client.create_event("event", Device::ordinal(0));
  const Signal never;
  const Signal queued;
  auto recorder = fork_gated_recorder(event, never);
  auto waiter = fork_process([&] {
    const TestStream& stuck = lasting_stream();
    auto behind = client.create_buffer({}, 4096, Device::ordinal(0));
    static_cast<void>(behind.data());
    stuck.block(event, Ticket{1});
    queued.raise();
    EXPECT_THROW(event.synchronize(kLongTimeout), PeerLost);
    behind.close();

    const auto count_mappings = [] {
      std::istringstream maps(read_file("/proc/self/maps"));
      int count = 0;
      for (std::string line; std::getline(maps, line);) count += line.find("memfd:") != line.npos ? 1 : 0;
      return count;
    };
    const TestStream other(1);
    const int before = count_mappings();
    static_cast<void>(client.create_buffer({}, 4096, host).data());
    static_cast<void>(client.create_buffer({}, 4096, Device::ordinal(1)).data());
    wait_until("the unmapping", [&] { return count_mappings() == before; });
    exit_now();
  });
  queued.await();
  recorder.kill();
  waiter.expect_success();
}

}  // namespace
}  // namespace cuev::test
