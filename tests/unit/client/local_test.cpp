#include "client/local/event_free_list.hpp"
#include "tests/harness/fixtures.hpp"

namespace cuev::test {
namespace {

using CudaFreeListTest = CudaLocalTest;

TEST_F(CudaFreeListTest, ReusesAnIdleEventUntilItIsClosed) {
  in_process([] {
    auto list =
        std::make_shared<detail::EventFreeList>(detail::GpuContext::primary_of(gpu()), EventOptions{});
    const Event* first = &*list->take();
    EXPECT_EQ(list.use_count(), 2);  // the idle event has a share
    {
      const PooledEvent again = list->take();
      EXPECT_EQ(&*again, first);
      list->close();
      EXPECT_EQ(list.use_count(), 2);
    }
    EXPECT_EQ(list.use_count(), 1);
  });
}

}  // namespace
}  // namespace cuev::test
