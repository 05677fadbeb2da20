#include "support/text.hpp"

#include <gtest/gtest.h>

namespace cuev::test {
namespace {

TEST(TextTest, PrintableEscapesOnlyWhatATerminalWouldActOn) {
  EXPECT_EQ(support::printable("é \"x\" 事"), "é \"x\" 事");
  EXPECT_EQ(support::printable("\x1b[0m\n\\\xc3"), R"(\x1b[0m\n\\\xc3)");
}

}  // namespace
}  // namespace cuev::test
