#include "proto/table.hpp"

#include <gtest/gtest.h>

namespace cuev::test {
namespace {

TEST(LayoutTest, RegionsAreWhereReleasedClientsLook) {
  const proto::Layout layout{65536, 262144, 16384};
  EXPECT_EQ(layout.completed_offset(), 0x10000);
  EXPECT_EQ(layout.status_offset(), 0x410000);
  EXPECT_EQ(layout.issue_offset(), 0x810000);
  EXPECT_EQ(layout.handle_offset(), 0xc10000);
  EXPECT_EQ(layout.holder_offset(), 0x1010000);
  EXPECT_EQ(layout.client_offset(), 0x2010000);
  EXPECT_EQ(layout.bytes(), 0x2110000);
}

}  // namespace
}  // namespace cuev::test
