#include "support/deadline.hpp"

#include <gtest/gtest.h>

#include <cuev/errors.hpp>
#include <cuev/timeout.hpp>
#include <limits>

namespace cuev::test {
namespace {

using namespace std::chrono_literals;

TEST(TimeoutTest, SaturatesAtBothEnds) {
  using Seconds = std::chrono::duration<double>;
  constexpr auto for_ever = std::chrono::nanoseconds::max();
  EXPECT_EQ(Timeout(1500us).duration(), 1500us);
  EXPECT_EQ(Timeout(-1s).duration(), 0s);
  EXPECT_EQ(Timeout(std::chrono::years::max()).duration(), for_ever);
  EXPECT_EQ(Timeout(Seconds(std::numeric_limits<double>::infinity())).duration(), for_ever);
  EXPECT_THROW(Timeout(Seconds(std::numeric_limits<double>::quiet_NaN())), InvalidArgument);
  EXPECT_FALSE(support::Deadline(for_ever).passed());
}

}  // namespace
}  // namespace cuev::test
