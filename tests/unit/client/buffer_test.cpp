#include "client/access.hpp"
#include "client/buffer/open_buffer.hpp"
#include "client/connection/fork_aware_handle.hpp"
#include "tests/harness/fixtures.hpp"

namespace cuev::test {
namespace {

using OpenBufferTest = DaemonTest;

TEST_F(OpenBufferTest, MemoryThatIsKeptMappedOutlastsTheCloseButTheNameDoesNot) {
  const SharedBuffer buffer = client.create_buffer("buffer", 100, host);
  detail::OpenBuffer& open = detail::Access::handle(buffer)->usable();
  *static_cast<int*>(open.data()) = 42;
  const auto kept = open.keep_mapped();
  open.close();
  EXPECT_THROW(open.data(), Closed);
  EXPECT_THROW(static_cast<void>(client.open_buffer("buffer", 0s)), NotFound);
  EXPECT_EQ(*static_cast<const int*>(kept.get()), 42);
}

}  // namespace
}  // namespace cuev::test
