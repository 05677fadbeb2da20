#include "daemon/base/descriptor_limits.hpp"

#include <sys/resource.h>

#include "tests/harness/processes.hpp"

namespace cuev::daemon {
namespace {

TEST(DescriptorLimitsTest, RaisesTheSoftLimitAndSplitsWhatTheDriverDoesNotNeed) {
  test::in_process([] {
    rlimit limit{100, 400};
    ASSERT_EQ(::setrlimit(RLIMIT_NOFILE, &limit), 0);
    const DescriptorLimits limits = divide_descriptor_limit();
    EXPECT_EQ(limits.clients, 150);
    EXPECT_EQ(limits.buffers, 150);
    ::getrlimit(RLIMIT_NOFILE, &limit);
    EXPECT_EQ(limit.rlim_cur, 400);
  });
}

}  // namespace
}  // namespace cuev::daemon
