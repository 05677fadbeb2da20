#include <gtest/gtest.h>

#include "client/queue/ring_allocator.hpp"
#include "client/queue/segment_size.hpp"

namespace cuev::detail {
namespace {

TEST(RingAllocatorTest, ARunNeverWrapsOrReachesWhatIsInUse) {
  RingAllocator ring(100);
  EXPECT_EQ(ring.find(101), std::nullopt);
  ring.take_up_to(70);
  EXPECT_EQ(ring.find(30), 70);
  EXPECT_EQ(ring.find(31), std::nullopt);
  ring.free_up_to(40);
  EXPECT_EQ(ring.find(40), 100);
  EXPECT_EQ(ring.offset_of(100), 0);
  EXPECT_EQ(ring.find(41), std::nullopt);
  ring.free_all();
  EXPECT_EQ(ring.find(100), 0);
}

TEST(SegmentSizeTest, ALoneItemGetsLittleMoreThanItNeedsAndAFullSegmentDoubles) {
  constexpr std::uint64_t gibibyte = 1 << 30;
  const SegmentSize item{1, 64, gibibyte};
  const SegmentSize first = next_segment_size({}, {}, item, UINT64_MAX).value();
  EXPECT_EQ(first.gpu, gibibyte + gibibyte / 8);
  const SegmentSize second = next_segment_size(first, item, item, UINT64_MAX).value();
  EXPECT_EQ(second.gpu, 4 * gibibyte);
  EXPECT_EQ(second.host, first.host);

  const SegmentSize limited = next_segment_size(first, item, item, 2 * gibibyte).value();
  EXPECT_GE(limited.gpu, gibibyte);
  EXPECT_LE(limited.bytes(), 2 * gibibyte);
  EXPECT_EQ(next_segment_size(first, item, item, gibibyte).has_value(), false);

  EXPECT_FALSE(is_oversized(second, item));
  EXPECT_TRUE(is_oversized(second, {}));
  EXPECT_FALSE(is_oversized(next_segment_size({}, {}, {1, 64, 0}, UINT64_MAX).value(), {}));
}

}  // namespace
}  // namespace cuev::detail
