// GPU writes that come after their process has closed the event, or died.
#include <csignal>

#include "tests/harness/fixtures.hpp"

namespace cuev::test {
namespace {

class ClosedEarlyTest : public ModeTest {};
CUEV_ON_STREAMS(ClosedEarlyTest);

TEST_P(ClosedEarlyTest, APendingRecordCompletesNoneOfThousandsOfNewEvents) {
  const Daemon small({"--max-events", "64"});
  client = small.connect();
  in_process([&] {
    Lane lane(0);
    const Signal gate;
    lane.hold_until(gate);
    lane.record(create("closed early"));
    std::vector<SharedEvent> alive;
    for (int made = 0; made < 5000; ++made) {
      if (alive.size() == 63) alive.erase(alive.begin());
      alive.push_back(create({}));
    }
    EXPECT_THROW(static_cast<void>(create({})), LimitExceeded);  // the closed one keeps its slot
    gate.raise();
    lane.finish();
    wait_until("the close", [&] { return small.holds() == 63; });
    alive.push_back(create({}));
    for (const auto& event : alive) EXPECT_FALSE(event.query());
  });
}

// A killed recorder's GPU work runs on while a child of its lives, and its write undoes the release.
class LateWriteTest : public CudaTest {
 protected:
  void check(bool daemon_dies, const std::function<void()>& let_the_write_come) {
    auto event = client.create_counter("event");
    const Shared<std::atomic<pid_t>> grandchild;
    auto recorder = fork_process([&] {
      Lane lane(0);
      const driver::HostRegistration written_word(written.address(), sizeof(std::uint64_t));
      lane.hold_until(gate);
      lane.record(event);
      driver::cuda().stream_write_value(lane.stream(), written_word.address(), 1, 0);
      lane.hold_until(Signal());
      lane.record(event);
      if (const pid_t pid = ::fork(); pid != 0) *grandchild = pid;
      ::alarm(120);
      wait_to_be_killed();
    });
    const Signal blocked;
    const Signal reach_the_wait;
    auto waiter = fork_process([&] {
      Lane lane(0);
      lane.hold_until(reach_the_wait);
      lane.block(client.open_event("event"), Ticket{2});
      blocked.raise();
      lane.finish();
    });
    blocked.await();
    wait_until("the fork", [&] { return *grandchild != 0; });
    if (daemon_dies) daemon.kill();
    recorder.kill();
    EXPECT_THROW(event.synchronize(Ticket{1}, kPatience), PeerLost);
    const auto reader = daemon_dies ? std::nullopt : std::optional(std::move(event));
    event.close();  // with no daemon, that leaves it all to the waiter

    let_the_write_come();
    if (reader) EXPECT_THROW(static_cast<void>(reader->query(Ticket{1})), PeerLost);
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
