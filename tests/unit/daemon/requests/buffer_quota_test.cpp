#include "daemon/requests/buffer_quota.hpp"

#include <cuev/errors.hpp>

#include "tests/harness/processes.hpp"

namespace cuev::daemon {
namespace {

TEST(BufferQuotaTest, ABufferCountsUntilItsLastUserLetsGo) {
  BufferQuota quota(1);
  ResourcesPtr first = quota.charge(allocate_host_buffer(8));
  ResourcesPtr second = first;
  first.reset();
  EXPECT_THAT([&] { quota.require_room(); }, test::fails_with<LimitExceeded>("limit of 1 buffers"));
  second.reset();
  EXPECT_EQ(quota.used(), 0);
  EXPECT_NO_THROW(quota.require_room());
}

}  // namespace
}  // namespace cuev::daemon
