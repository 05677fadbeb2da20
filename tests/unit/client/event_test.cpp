#include "client/event/core/event_errors.hpp"
#include "client/event/core/wait_report.hpp"
#include "client/event/host_wait.hpp"
#include "tests/unit/client/open_counter.hpp"

namespace cuev::test {
namespace {

class EventUnitTest : public OpenCounterTest {
 protected:
  bool wait_quietly_for(std::uint64_t ticket, Timeout timeout = kLongTimeout) {
    detail::Backoff backoff(timeout, WaitPolicy::sleep);
    return detail::wait_quietly(*event, ticket, detail::Stage::completed, backoff);
  }
};

TEST_F(EventUnitTest, AQuietWaitIsFalseOnlyWhenTheTimeIsUp) {
  counter.record(host);
  EXPECT_TRUE(wait_quietly_for(1));
  EXPECT_FALSE(wait_quietly_for(2, 1ms));
  counter.close();
  EXPECT_TRUE(wait_quietly_for(2));
  EXPECT_THROW(static_cast<void>(detail::query_ticket(*event, 2)), Closed);
  event->close();
  EXPECT_TRUE(wait_quietly_for(2));
}

TEST_F(EventUnitTest, AQuietWaitPassesOnWhateverAnInterruptThrows) {
  const InterruptScope scope([] { throw TimeoutError("the program's own"); });
  EXPECT_THAT([&] { wait_quietly_for(1); }, fails_with<TimeoutError>("the program's own"));
}

TEST_F(EventUnitTest, ACallKeepsAClosedOpeningFromRetiring) {
  {
    const detail::CallGuard call(*event);
    event->close();
    EXPECT_EQ(event->holder().left, 0);
    EXPECT_THROW(detail::CallGuard{*event}, Closed);
  }
  wait_until("the close", [&] { return daemon.openings() == 1; });
}

TEST_F(EventUnitTest, AThreadsWaitShowsBeforeALoopsAndGoesWithItsReport) {
  const auto now = support::Clock::now();
  detail::WaitReport in_loop(*event, {1}, true);
  in_loop.show(now - 1s);
  EXPECT_EQ(event->holder().waiting_for, 1);
  {
    detail::WaitReport in_thread(*event, {2});
    in_thread.show(now);
    in_loop.show(now - 1s);
    EXPECT_EQ(event->holder().waiting_for, 2);
  }
  EXPECT_EQ(event->holder().waiting_for, 0);
}

TEST_F(EventUnitTest, ABreakHoldsAQueuedWaitAtItsGateUntilThatIsOpened) {
  detail::QueuedWaits& waits = event->queued_waits();
  const auto& gate = daemon.table().gate(event->holder_index());
  const std::uint64_t needed = waits.add(1, 0, nullptr);
  EXPECT_GE(gate, needed);
  EXPECT_THAT(waits.take_broken(false), testing::IsEmpty());

  event->break_for(proto::BreakReason::request);
  EXPECT_LT(gate, needed);
  EXPECT_TRUE(waits.holds_work_back(0));
  EXPECT_THAT(waits.take_broken(false),
              testing::ElementsAre(testing::Field(&detail::QueuedWaits::Entry::thread_id, ::gettid())));
  EXPECT_THAT(detail::broken_error(*event, 1).what(), testing::HasSubstr("broke it on request"));

  waits.open_gate();
  EXPECT_GE(gate, needed);
  EXPECT_FALSE(waits.holds_work_back(0));
}

}  // namespace
}  // namespace cuev::test
