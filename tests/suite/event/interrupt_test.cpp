// What a host program, such as an interpreter, needs: giving up waits, and leaving through _exit.
#include "tests/harness/fixtures.hpp"

namespace cuev::test {
namespace {

struct GiveUp {};

// Whether `wait` ended with the exception of its second check.
bool is_interrupted(const std::function<void()>& wait) {
  int checks = 0;
  const InterruptScope scope([&] {
    if (++checks == 2) throw GiveUp{};
  });
  try {
    wait();
  } catch (const GiveUp&) {
    return true;
  }
  return false;
}

using InterruptTest = DaemonTest;

TEST_F(InterruptTest, EndsAWaitForATicketAndLeavesTheEventUsable) {
  const auto event = client.create_counter();
  EXPECT_TRUE(is_interrupted([&] { event.synchronize(); }));
  EXPECT_TRUE(is_interrupted([&] { event.wait_next(Ticket{0}, {}, WaitPolicy::spin); }));
  daemon.await_sleepers(0);
  EXPECT_FALSE(is_interrupted([&] { event.synchronize(event.record(host)); }));
  EXPECT_THROW(InterruptScope(std::function<void()>()), InvalidArgument);
}

TEST_F(InterruptTest, WithdrawsARequest) {
  EXPECT_TRUE(is_interrupted([&] { std::ignore = client.open_event("late", Timeout{}); }));
  const auto event = client.create_counter("late");
  EXPECT_EQ(daemon.openings(), 1);

  daemon.pause();
  EXPECT_TRUE(is_interrupted([&] { std::ignore = client.create_counter("other"); }));
  daemon.resume();
  EXPECT_EQ(client.create_counter("other").name(), "other");
}

TEST_F(InterruptTest, EndsAWaitForADaemon) {
  EXPECT_TRUE(is_interrupted([&] { Client::connect({.socket = daemon.folder() / "nobody"}); }));
}

TEST_F(InterruptTest, CheckMayItselfUseTheClient) {
  std::optional<SharedEvent> made;
  const InterruptScope scope([&] {
    if (!made) made = client.create_counter("late");
  });
  EXPECT_EQ(client.open_event("late", kLongTimeout).name(), "late");
}

TEST_F(CudaLocalTest, InterruptEndsAWaitForALocalEvent) {
  in_process([] {
    const Signal gate;
    TestStream stream(0);
    const Event event;
    stream.hold_until(gate);
    event.record(stream.get());
    EXPECT_TRUE(is_interrupted([&] { event.synchronize(); }));
    gate.raise();
  });
}

class QuickExitTest : public ModeTest {};
CUEV_ON_STREAMS(QuickExitTest);

TEST_P(QuickExitTest, PreparedProcessFinishesItsRecordAndCountsAsClosing) {
  const auto event = create("event");
  const Signal gate;
  auto recorder = fork_process([&] {
    TestStream stream(0);
    stream.hold_until(gate);
    stream.record(event);
    prepare_for_exit();
    ::_exit(0);
  });
  wait_until("the record", [&] { return event.issued() == Ticket{1}; });
  EXPECT_EQ(recorder.wait(support::Deadline(100ms)), std::nullopt);
  gate.raise();
  recorder.expect_success();
  EXPECT_TRUE(event.query(Ticket{1}));
  EXPECT_THROW(event.synchronize(Ticket{2}, kLongTimeout), Closed);
}

}  // namespace
}  // namespace cuev::test
