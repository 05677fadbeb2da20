// Beside the CUDA runtime, which needs the real driver.
#include <cuda_runtime.h>

#include "tests/harness/fixtures.hpp"

namespace cuev::test {
namespace {

using RuntimeTest = CudaTest;

TEST_F(RuntimeTest, EventPassesForACudaEventAndQueryLeavesNoError) {
  in_process([] {
    ASSERT_EQ(cudaSetDevice(0), cudaSuccess);
    const Signal gate;
    TestStream stream(0);
    const Event event(Device::current(), {.interprocess = true});
    stream.hold_until(gate);
    EXPECT_EQ(cudaEventRecord(event, stream.get()), cudaSuccess);
    EXPECT_FALSE(event.query());
    EXPECT_EQ(cudaGetLastError(), cudaSuccess);
    gate.raise();
    EXPECT_EQ(cudaEventSynchronize(event), cudaSuccess);

    cudaIpcEventHandle_t native{};
    EXPECT_EQ(cudaIpcGetEventHandle(&native, event), cudaSuccess);
    EXPECT_THAT([&] { return Event::from_ipc_handle(Device::current(), native); },
                fails_with<InvalidArgument>("this process made it"));
  });
}

TEST_F(RuntimeTest, RuntimeOpensASharedEventsHandle) {
  const auto shared = client.create_event();
  in_process([&] {
    cudaEvent_t raw = nullptr;
    EXPECT_EQ(cudaIpcOpenEventHandle(&raw, shared.ipc_handle()), cudaSuccess);
  });
}

TEST_F(RuntimeTest, AfterADeviceResetDestructorsAreSafeAndThePoolStartsAgain) {
  in_process([] {
    ASSERT_EQ(cudaSetDevice(0), cudaSuccess);
    EventPool pool;
    std::optional<Event> old(Device::current());
    const std::uint64_t old_id = pool.get(Device::current())->id();
    ASSERT_EQ(cudaDeviceReset(), cudaSuccess);
    old.reset();
    const auto fresh = pool.get(Device::ordinal(0));
    EXPECT_NE(fresh->id(), old_id);
    fresh->record();
    fresh->synchronize(kLongTimeout);
    pool.empty_cache();
  });
}

TEST_F(RuntimeTest, AfterADeviceResetTheAllocatorHandsOutOnlyLiveMemory) {
  in_process([] {
    ASSERT_EQ(cudaSetDevice(0), cudaSuccess);
    PinnedAllocator allocator;
    const std::array blocks{allocator.allocate(512), allocator.allocate(512), allocator.allocate(4096)};
    allocator.record_stream(blocks[0], {});
    for (void* block : blocks) allocator.deallocate(block);
    ASSERT_EQ(cudaDeviceReset(), cudaSuccess);
    ASSERT_EQ(cudaSetDevice(0), cudaSuccess);
    for (const std::size_t bytes : {1024U, 512U, 512U, 4096U}) {
      void* block = allocator.allocate(bytes);
      unsigned flags = 0;
      EXPECT_EQ(cudaHostGetFlags(&flags, block), cudaSuccess);
    }
    EXPECT_THAT(allocator.stats(), testing::FieldsAre(6144, 0, 0, testing::_, 0, 7));
  });
}

TEST_F(RuntimeTest, ExamplePrintsTheSum) {
  Program example({built("cuev-example-hand-off")}, {{"CUEV_SOCKET", daemon.socket()}});
  EXPECT_EQ(example.finish(), 0) << example.err();
  EXPECT_THAT(example.out(), testing::StartsWith("sum 549755289600, read in "));
}

}  // namespace
}  // namespace cuev::test
