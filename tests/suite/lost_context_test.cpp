// A recorder that lives on without its CUDA context, or without a working stream.
#include <future>

#include "support/text.hpp"
#include "tests/harness/fixtures.hpp"
#include "tests/harness/messages.hpp"

namespace cuev::test {
namespace {

using driver::cuda;

// Its stream must not be destroyed after its context.
Lane& lasting_lane() { return make_for_good<Lane>(0); }

class LostContextTest : public ModeTest {
 protected:
  // Completes ticket 1, does `then`, and lives on until the test is over.
  Child fork_recorder(const SharedEvent& event, const std::function<void(Lane&, const Kernel& trap)>& then) {
    return fork_process([&] {
      Lane& lane = lasting_lane();
      const Kernel trap("trap");
      event.synchronize(lane.record(event), kPatience);
      then(lane, trap);
      over.await();
    });
  }

  void expect_break(const SharedEvent& event, Child& recorder) {
    EXPECT_THAT(
        [&] { event.synchronize(Ticket{2}, kPatience); },
        fails_with<PeerLost>(support::concat("pid ", recorder.pid()), "lost its CUDA context", "broken"));
    EXPECT_TRUE(event.query(Ticket{1}));
    EXPECT_EQ(create("event").issued(), Ticket{0});
    over.raise();
    recorder.expect_success();
  }

  Signal gate;
  Signal over;
};
CUEV_ON_STREAMS(LostContextTest);

TEST_P(LostContextTest, AFaultWithARecordPendingBreaksTheEventAndFreesWaiters) {
  const auto event = create("event");
  auto recorder = fork_recorder(event, [&](Lane& lane, const Kernel& trap) {
    lane.hold_until(gate);
    trap.launch(lane);
    lane.record(event);
  });
  in_process([&] {
    const Lane lane(0);
    lane.block(event, Ticket{2});
    gate.raise();
    EXPECT_THROW(event.synchronize(Ticket{2}, kPatience), PeerLost);
    if (GetParam() == Mode::Counter) lane.finish();
    ::_exit(HasFailure() ? 1 : 0);
  });
  expect_break(event, recorder);
}

TEST_P(LostContextTest, AFaultWithNothingPendingEndsASleepersWait) {
  const auto event = create("event");
  auto recorder = fork_recorder(event, [](Lane& lane, const Kernel& trap) { trap.launch(lane); });
  expect_break(event, recorder);
}

TEST_P(LostContextTest, ARecordAfterAFaultSaysWhatToDoAndBreaksTheEventAtOnce) {
  const auto event = create("event");
  auto recorder = fork_recorder(event, [&](Lane& lane, const Kernel& trap) {
    trap.launch(lane);
    EXPECT_THROW(lane.finish(), CudaError);
    EXPECT_THAT([&] { lane.record(event); }, fails_with<CudaError>("\"event\"", "faulted", "restart"));
    EXPECT_THROW(static_cast<void>(event.query(Ticket{2})), PeerLost);
    gate.raise();
  });
  gate.await();
  expect_break(event, recorder);
}

TEST_P(LostContextTest, AResetStraightAfterAFaultHidesNothing) {
  const auto event = create("event");
  auto recorder = fork_recorder(event, [&](Lane& lane, const Kernel& trap) {
    lane.hold_until(gate);
    trap.launch(lane);
    lane.record(event);
    gate.raise();
    EXPECT_THROW(lane.finish(), CudaError);
    cuda().primary_reset(0);
  });
  expect_break(event, recorder);
}

// The driver finishes queued work first. The waiter keeps the background thread asking it meanwhile.
TEST_P(LostContextTest, AResetAloneLosesNoRecordAndTheNewContextCarriesOn) {
  const auto event = create("event");
  auto recorder = fork_recorder(event, [&](Lane& lane, const Kernel& /*trap*/) {
    lane.hold_until(gate);
    lane.record(event);
    cuda().primary_reset(0);
    Lane& next = lasting_lane();
    EXPECT_THROW(event.synchronize(Ticket{3}, 400ms), TimeoutError);
    next.record(event);
  });
  wait_until("the record", [&] { return event.issued() == Ticket{2}; });
  EXPECT_THROW(event.synchronize(Ticket{2}, 400ms), TimeoutError);
  gate.raise();
  event.synchronize(Ticket{3}, kPatience);
  over.raise();
  recorder.expect_success();
}

TEST_P(LostContextTest, TheSlotComesBackWhileTheRecorderStillLives) {
  const Daemon small({"--max-events", "1"});
  client = small.connect();
  in_process([&] {
    Lane& lane = lasting_lane();
    const Kernel trap("trap");
    auto event = create("event");
    lane.hold_until(gate);
    trap.launch(lane);
    lane.record(event);
    gate.raise();
    EXPECT_THROW(event.synchronize(kPatience), PeerLost);
    event.close();
    await_free_slots(client, 1);
  });
}

using CudaStuckStreamTest = CudaTest;

TEST_F(CudaStuckStreamTest, AnIpcProducerBehindADeadConsumerIsToldAndSoAreTheOtherConsumers) {
  const auto channel = client.create_channel({}, 8, host, {.slots = 1, .kind = EventKind::ipc});
  const Signal never;
  const Signal published;
  auto doomed = fork_process([&] {
    Lane lane(0);
    const auto consumer = channel.consumer();
    auto message = consumer.receive(lane.stream(), kPatience);
    lane.hold_until(never);
    message.release(lane.stream());
    wait_to_be_killed();
  });
  auto bystander = fork_process([&] {
    const auto consumer = channel.consumer();
    consumer.receive(host, kPatience).release(host);
    EXPECT_THAT([&] { return consumer.receive(host, kPatience); },
                fails_with<PeerLost>("stuck", "restarted"));
  });
  auto producer = fork_process([&] {
    const Lane lane(0);
    const auto told = std::make_shared<std::promise<void>>();
    const auto subscription = channel.on_broken([told](const PeerLost& /*error*/) { told->set_value(); });
    auto end = channel.producer();
    end.wait_for_consumers(2, kPatience);
    for (int sent = 0; sent < 2; ++sent) end.acquire(lane.stream(), kPatience).publish(lane.stream(), 0);
    end.close();
    published.raise();
    told->get_future().get();
    EXPECT_THAT([&] { channel.synchronize(Ticket{2}); }, fails_with<PeerLost>("stuck"));
    ::_exit(HasFailure() ? 1 : 0);
  });
  published.await();
  doomed.kill();
  bystander.expect_success();
  producer.expect_success();
}

}  // namespace
}  // namespace cuev::test
