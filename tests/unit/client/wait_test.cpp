#include "client/wait/backoff.hpp"
#include "client/wait/interrupts.hpp"
#include "tests/harness/processes.hpp"

namespace cuev::test {
namespace {

void back_off_until_done(detail::Backoff& backoff) {
  while (backoff.advance()) backoff.nap();
}

TEST(BackoffTest, WithNoTimeItNeitherSpinsNorWaits) {
  detail::Backoff backoff(0s, WaitPolicy::spin);
  EXPECT_EQ(backoff.looks_this_round(), 0);
  EXPECT_FALSE(backoff.advance());
}

TEST(BackoffTest, GivesUpNoSoonerThanItsTimeoutAndStopsSpinningUnlessAskedToSpin) {
  for (const WaitPolicy policy : {WaitPolicy::sleep, WaitPolicy::spin}) {
    detail::Backoff backoff(5ms, policy);
    back_off_until_done(backoff);
    EXPECT_GE(backoff.waited(), 5ms);
    EXPECT_EQ(backoff.spinning(), policy == WaitPolicy::spin);
    EXPECT_EQ(backoff.longest_sleep(), 0ns);
  }
}

TEST(BackoffTest, AConditionEndsTheWaitOnlyWhileItsScopeLives) {
  detail::Backoff backoff(Timeout{}, WaitPolicy::sleep);
  {
    const detail::Backoff::Until until(backoff, [] { return true; });
    EXPECT_FALSE(backoff.advance());
  }
  EXPECT_TRUE(backoff.advance());
}

TEST(BackoffTest, SleepsAreShortEnoughForAnInterruptScope) {
  detail::Backoff backoff(Timeout{}, WaitPolicy::sleep);
  EXPECT_GT(backoff.longest_sleep(), detail::Interrupts::kInterval);
  const InterruptScope scope([] { throw std::domain_error("interrupted"); });
  EXPECT_EQ(backoff.longest_sleep(), detail::Interrupts::kInterval);
  EXPECT_THROW(back_off_until_done(backoff), std::domain_error);
}

TEST(InterruptsTest, AWaitInsideTheCheckDoesNotRunItAgain) {
  using detail::Interrupts;
  int checks = 0;
  const InterruptScope scope([&] {
    ++checks;
    Interrupts::check(support::Clock::now(), Interrupts::When::at_once);
  });
  Interrupts::check(support::Clock::now(), Interrupts::When::at_once);
  EXPECT_EQ(checks, 1);
}

}  // namespace
}  // namespace cuev::test
