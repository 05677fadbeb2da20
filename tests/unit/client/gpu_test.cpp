#include "client/gpu/gpu_context.hpp"
#include "client/gpu/pinned_mapping.hpp"
#include "tests/harness/fixtures.hpp"

namespace cuev::test {
namespace {

using CudaContextUnitTest = CudaLocalTest;

TEST_F(CudaContextUnitTest, EveryWayToAContextGivesOneObject) {
  in_process([] {
    const TestStream stream(0);
    const auto& context = detail::GpuContext::primary_of(gpu());
    EXPECT_EQ(&detail::GpuContext::of_stream(stream.get()), &context);
    EXPECT_EQ(&detail::GpuContext::of(context.get()), &context);
    EXPECT_TRUE(context.is_primary());
    EXPECT_EQ(context.device(), gpu());
    in_process([&] { EXPECT_THROW(context.refuse_if_inherited(), Error); });
  });
}

TEST_F(CudaContextUnitTest, AStreamWritesThroughAPinnedMapping) {
  in_process([] {
    const TestStream stream(0);
    const auto memory = std::make_shared<support::Mapping>(support::map_anonymous(4096));
    {
      const detail::PinnedMapping pinned(memory);
      stream.raise(pinned.device_address());
      stream.finish();
    }
    EXPECT_EQ(static_cast<const std::atomic<std::uint64_t>*>(memory->get_address())->load(), 1);
  });
}

}  // namespace
}  // namespace cuev::test
