// A recorder that lives on without its CUDA context.
#include "support/text.hpp"
#include "tests/harness/fixtures.hpp"

namespace cuev::test {
namespace {

using driver::cuda;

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

}  // namespace
}  // namespace cuev::test
