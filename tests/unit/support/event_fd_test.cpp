#include "support/event_fd.hpp"

#include <gtest/gtest.h>
#include <poll.h>

namespace cuev::test {
namespace {

TEST(EventFdTest, IsReadableFromASignalUntilTheDrain) {
  const support::EventFd event;
  const auto is_readable = [&] {
    pollfd wanted{event.fd(), POLLIN, 0};
    return ::poll(&wanted, 1, 0) == 1;
  };
  EXPECT_FALSE(is_readable());
  event.signal();
  event.signal();
  EXPECT_TRUE(is_readable());
  EXPECT_TRUE(event.drain());
  EXPECT_FALSE(is_readable());
  EXPECT_FALSE(event.drain());
}

}  // namespace
}  // namespace cuev::test
