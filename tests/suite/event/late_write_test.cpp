// GPU writes that come after their process has closed the event, or died.
#include <csignal>
#include <thread>

#include "tests/harness/fixtures.hpp"

namespace cuev::test {
namespace {

class ClosedEarlyTest : public ModeTest {};
CUEV_ON_STREAMS(ClosedEarlyTest);

TEST_P(ClosedEarlyTest, APendingRecordCompletesNoneOfThousandsOfNewEvents) {
  const Daemon small({"--max-events", "64"});
  client = small.connect();
  in_process([&] {
    TestStream stream(0);
    const Signal gate;
    stream.hold_until(gate);
    stream.record(create("closed early"));
    std::vector<SharedEvent> alive;
    for (int made = 0; made < 5000; ++made) {
      if (alive.size() == 63) alive.erase(alive.begin());
      alive.push_back(create({}));
    }
    EXPECT_THROW(static_cast<void>(create({})), LimitExceeded);  // the closed one keeps its slot
    gate.raise();
    stream.finish();
    wait_until("the close", [&] { return small.openings() == 63; });
    alive.push_back(create({}));
    for (const auto& event : alive) EXPECT_FALSE(event.query());
  });
}

using CudaSurvivorTest = CudaTest;

TEST_F(CudaSurvivorTest, ARecorderThatOutlivesAnotherKeepsTheSlotOnlyUntilItsWriteHasLanded) {
  const Daemon small({"--max-events", "1"});
  client = small.connect();
  auto event = client.create_counter("event");
  const Signal never;
  const Signal gate;
  const Signal recorded;
  const Signal over;
  auto doomed = fork_gated_recorder(event, never);
  wait_until("the first record", [&] { return event.issued() == Ticket{1}; });
  auto survivor = fork_process([&] {
    TestStream stream(0);
    auto same = client.open_event("event");
    stream.hold_until(gate);
    stream.record(same);
    recorded.raise();
    EXPECT_THROW(same.synchronize(kLongTimeout), PeerLost);
    same.close();
    over.await();
  });
  recorded.await();
  doomed.kill();
  event.close();
  wait_until("the others to leave", [&] { return small.openings() == 1; });
  std::this_thread::sleep_for(200ms);  // for a close that must not happen yet
  EXPECT_EQ(small.openings(), 1);
  gate.raise();
  await_free_slots(client, 1);
  over.raise();
  survivor.expect_success();
}

// A killed recorder's GPU work runs on while a child of its lives, and its write undoes the release.
class LateWriteTest : public CudaTest {
 protected:
  void check(bool daemon_dies, const std::function<void()>& let_the_write_come) {
    auto event = client.create_counter("event");
    const Shared<std::atomic<pid_t>> grandchild;
    auto recorder = fork_process([&] {
      TestStream stream(0);
      const driver::HostRegistration written_word(written.address(), sizeof(std::uint64_t));
      stream.hold_until(gate);
      stream.record(event);
      driver::cuda().stream_write_value(stream.get(), written_word.address(), 1, 0);
      stream.hold_until(Signal());
      stream.record(event);
      if (const pid_t pid = ::fork(); pid != 0) *grandchild = pid;
      ::alarm(120);
      wait_to_be_killed();
    });
    const Signal blocked;
    const Signal reach_the_wait;
    auto waiter = fork_process([&] {
      TestStream stream(0);
      stream.hold_until(reach_the_wait);
      auto same = client.open_event("event");
      stream.block(same, Ticket{2});
      blocked.raise();
      EXPECT_THROW(same.synchronize(Ticket{2}, kLongTimeout), PeerLost);
      same.close();
      stream.finish();
    });
    blocked.await();
    wait_until("the fork", [&] { return *grandchild != 0; });
    if (daemon_dies) daemon.kill();
    recorder.kill();
    EXPECT_THROW(event.synchronize(Ticket{1}, kLongTimeout), PeerLost);
    if (daemon_dies) event.close();  // which leaves it all to the waiter

    let_the_write_come();
    if (!daemon_dies) EXPECT_THROW(static_cast<void>(event.query(Ticket{1})), PeerLost);
    reach_the_wait.raise();
    waiter.expect_success();
    end_adopted(*grandchild, SIGKILL);
  }

  Signal gate;
  Signal written;
};

class GpuLateWriteTest : public LateWriteTest {
 protected:
  std::function<void()> open_the_gate = [this] {
    gate.raise();
    written.await();
  };
};

// The simulator's streams die with their process.
class SimulatedLateWriteTest : public LateWriteTest {
 protected:
  std::function<void()> write_by_hand = [this] { daemon.table().completed(0).word = 1; };
};

TEST_F(GpuLateWriteTest, CompletesNothingAndStrandsNoStream) { check(false, open_the_gate); }
TEST_F(GpuLateWriteTest, EvenWithNoDaemon) { check(true, open_the_gate); }
TEST_F(SimulatedLateWriteTest, CompletesNothingAndStrandsNoStream) { check(false, write_by_hand); }
TEST_F(SimulatedLateWriteTest, EvenWithNoDaemon) { check(true, write_by_hand); }

}  // namespace
}  // namespace cuev::test
