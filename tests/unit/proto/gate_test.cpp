#include "proto/gate.hpp"

#include <gtest/gtest.h>

namespace cuev::proto {
namespace {

class GateTest : public testing::Test {
 protected:
  GateTest() { holder.generation = 7; }

  // As the driver compares.
  [[nodiscard]] bool passes(std::uint64_t value) const {
    return static_cast<std::int64_t>(word - value) >= 0;
  }

  Word word{0};
  Gate gate{word};
  HolderEntry holder{};
};

TEST_F(GateTest, ClosingStopsOnlyTheTicketsThatHadNotCompleted) {
  const std::uint64_t base = gate.arm();
  EXPECT_TRUE(passes(base + 4));
  gate.close(holder, 7, 3);
  EXPECT_TRUE(passes(base + 3));
  EXPECT_FALSE(passes(base + 4));
  gate.open(base + 4);
  EXPECT_TRUE(passes(base + 4));
}

TEST_F(GateTest, ASecondBreakerDoesNotCloseItAgain) {
  const std::uint64_t base = gate.arm();
  gate.close(holder, 7, 0);
  gate.open(base + 1);
  gate.close(holder, 7, 0);
  EXPECT_TRUE(passes(base + 1));
}

TEST_F(GateTest, AnotherEventsBreakLeavesItArmed) {
  const std::uint64_t base = gate.arm();
  gate.close(holder, 6, 0);
  EXPECT_TRUE(passes(base + 1));
}

TEST_F(GateTest, AWaitOfAnEarlierLifePassesWhenALaterOneIsClosed) {
  const std::uint64_t old_wait = gate.arm() + 1000;
  gate.open(old_wait);
  const std::uint64_t base = gate.arm();
  gate.close(holder, 7, 0);
  EXPECT_TRUE(passes(old_wait));
  EXPECT_FALSE(passes(base + 1));
}

}  // namespace
}  // namespace cuev::proto
