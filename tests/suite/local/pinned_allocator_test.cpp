#include <cstring>
#include <thread>

#include "tests/harness/fixtures.hpp"

namespace cuev::test {
namespace {

using driver::cuda;
using CudaPinnedAllocatorTest = CudaLocalTest;

bool is_pinned(void* memory) {
  CUdeviceptr address = 0;
  return cuda().host_get_device_pointer.unchecked(&address, memory, 0) == CUDA_SUCCESS;
}

TEST_F(CudaPinnedAllocatorTest, FreedBlockServesItsSizeClassUntilTheCacheIsEmptied) {
  in_process([] {
    const TestStream stream(0);
    constexpr std::size_t block_bytes = 5 << 20;
    PinnedAllocator allocator;
    void* first = allocator.allocate(block_bytes - 1000);
    EXPECT_TRUE(is_pinned(first));
    allocator.deallocate(first);
    EXPECT_EQ(allocator.stats().cached_bytes, block_bytes);
    void* larger = allocator.allocate(block_bytes + 1);
    EXPECT_NE(larger, first);
    EXPECT_EQ(allocator.allocate(block_bytes), first);
    std::memset(first, 1, block_bytes);
    allocator.deallocate(larger);
    allocator.empty_cache();
    EXPECT_TRUE(is_pinned(first));
    EXPECT_FALSE(is_pinned(larger));
    EXPECT_THAT(allocator.stats(), testing::FieldsAre(block_bytes, 0, 0, 11 << 20, 1, 2));
  });
}

// Copies 1 out of a block, slowly, while the block is freed and the next one is filled with 2.
std::uint64_t copy_while_freeing(bool record_stream) {
  const Signal gate;
  TestStream stream(0);
  const PinnedReader reader(stream);
  PinnedAllocator allocator;
  auto* source = new (allocator.allocate(PinnedReader::kBytes)) std::uint64_t{1};
  stream.hold_until(gate);
  if (record_stream) allocator.record_stream(source, stream.get());
  const auto& copied = reader.read(source);
  allocator.deallocate(source);
  new (allocator.allocate(PinnedReader::kBytes)) std::uint64_t{2};
  gate.raise();
  stream.finish();
  return copied;
}

TEST_F(CudaPinnedAllocatorTest, EverySizeGetsABlockThatFitsItClosely) {
  in_process([] {
    PinnedAllocator allocator;
    for (std::size_t bytes = 1; bytes < 4 << 20; bytes += bytes / 16 + 1) {
      void* block = allocator.allocate(bytes);
      EXPECT_GE(allocator.stats().in_use_bytes, bytes);
      EXPECT_LE(allocator.stats().in_use_bytes, bytes + std::max<std::size_t>(bytes / 4, 511));
      allocator.deallocate(block);
    }
  });
}

TEST_F(CudaPinnedAllocatorTest, BlockIsNotReusedUnderASlowCopy) {
  in_process([] { EXPECT_EQ(copy_while_freeing(true), 1); });
}

TEST_F(CudaPinnedAllocatorTest, ControlWithoutRecordStreamCorruptsTheCopy) {
  in_process([] { EXPECT_EQ(copy_while_freeing(false), 2); });
}

TEST_F(CudaPinnedAllocatorTest, BlockWaitsForEveryOneOfItsStreams) {
  in_process([] {
    const std::array<Signal, 2> gates;
    TestStream first(0);
    TestStream second(Device::count() - 1);
    PinnedAllocator allocator;
    auto* block = static_cast<char*>(allocator.allocate(4096));
    second.hold_until(gates[1]);
    const driver::ContextScope scope(driver::context_of(first.get()));
    first.hold_until(gates[0]);
    allocator.record_stream(block, first.get());
    allocator.record_stream(block + 4095, second.get());
    std::jthread([&] { allocator.deallocate(block); }).join();

    gates[0].raise();
    first.finish();
    allocator.empty_cache();
    EXPECT_EQ(allocator.stats().pending_bytes, 4096);
    gates[1].raise();
    second.finish();
    EXPECT_EQ(allocator.allocate(4096), block);
    allocator.deallocate(block);
    EXPECT_EQ(allocator.stats().cached_bytes, 4096);
  });
}

TEST_F(CudaPinnedAllocatorTest, BlockThatAGraphUsesIsNeverReused) {
  in_process([] {
    TestStream stream(0);
    const PinnedReader reader(stream);
    PinnedAllocator allocator;
    auto* source = new (allocator.allocate(PinnedReader::kBytes)) std::uint64_t{1};
    const std::uint64_t* copied = nullptr;
    const Graph graph(stream, [&] {
      copied = &reader.read(source);
      allocator.record_stream(source, stream.get());
    });
    allocator.deallocate(source);
    stream.finish();
    allocator.empty_cache();
    new (allocator.allocate(PinnedReader::kBytes)) std::uint64_t{2};
    graph.replay();
    stream.finish();
    EXPECT_EQ(*copied, 1);
  });
}

TEST_F(CudaPinnedAllocatorTest, DestructorNeitherWaitsForACopyNorPullsItsMemoryAway) {
  in_process([] {
    const Signal gate;
    TestStream stream(0);
    const PinnedReader reader(stream);
    std::optional<PinnedAllocator> allocator(std::in_place);
    auto* source = new (allocator->allocate(PinnedReader::kBytes)) std::uint64_t{42};
    stream.hold_until(gate);
    const auto& copied = reader.read(source);
    allocator->record_stream(source, stream.get());
    allocator->deallocate(source);
    allocator.reset();
    EXPECT_TRUE(stream.is_held_up());
    gate.raise();
    stream.finish();
    EXPECT_EQ(copied, 42);
    wait_until("the block to be unpinned", [&] { return !is_pinned(source); });
  });
}

TEST_F(CudaPinnedAllocatorTest, BacksPmrContainersWithAnyAlignment) {
  in_process([] {
    const TestStream stream(0);
    PinnedAllocator allocator;
    std::pmr::memory_resource& resource = *allocator.resource();
    {
      std::pmr::vector<int> numbers(1000, 7, &resource);
      EXPECT_TRUE(is_pinned(numbers.data()));
      allocator.record_stream(&numbers[500], stream.get());
    }
    for (const std::size_t alignment : {1U, 256U, 512U, 1U << 16}) {
      void* memory = resource.allocate(100, alignment);
      EXPECT_EQ(reinterpret_cast<std::uintptr_t>(memory) % std::max<std::size_t>(alignment, 256), 0);
      std::memset(memory, 1, 100);
      resource.deallocate(memory, 100, alignment);
    }
    EXPECT_EQ(allocator.stats().in_use_bytes, 0);
    EXPECT_THROW(std::ignore = resource.allocate(std::size_t{1} << 60), std::bad_alloc);
    EXPECT_NE(resource, *PinnedAllocator().resource());
  });
}

TEST_F(CudaPinnedAllocatorTest, MistakesAreErrorsAndChangeNothing) {
  in_process([] {
    PinnedAllocator allocator;
    auto* block = static_cast<char*>(allocator.allocate(0));
    const auto refused = fails_with<InvalidArgument>("has not handed out");
    int foreign = 0;
    EXPECT_THAT([&] { allocator.deallocate(&foreign); }, refused);
    EXPECT_THAT([&] { allocator.deallocate(block + 1); }, refused);
    EXPECT_THAT([&] { allocator.record_stream(block + 512, {}); }, refused);
    EXPECT_THAT([&] { return allocator.allocate(SIZE_MAX); }, fails_with<LimitExceeded>("cannot pin"));
    allocator.deallocate(nullptr);
    allocator.deallocate(block);
    EXPECT_THAT([&] { allocator.deallocate(block); }, refused);
    EXPECT_THAT([&] { allocator.record_stream(block, {}); }, refused);
    EXPECT_THAT(allocator.stats(), testing::FieldsAre(0, 0, 512, 512, 0, 1));
  });
}

TEST_F(CudaPinnedAllocatorTest, ThreadsThatShareItCopyOnlyTheirOwnData) {
  in_process([] {
    PinnedAllocator allocator;
    const auto work = [&](std::uint64_t first) {
      TestStream stream(0);
      const PinnedReader reader(stream);
      std::vector<const std::uint64_t*> copies;
      for (std::uint64_t value = first; value < first + 500; ++value) {
        auto* source = new (allocator.allocate(PinnedReader::kBytes)) std::uint64_t{value};
        copies.push_back(&reader.read(source));
        allocator.record_stream(source, stream.get());
        allocator.deallocate(source);
        if (value % 100 == 0) allocator.empty_cache();
      }
      stream.finish();
      for (const auto* copy : copies) ASSERT_EQ(*copy, first++);
    };
    {
      const std::array threads{std::jthread(work, 0), std::jthread(work, 10'000), std::jthread(work, 20'000)};
    }
    allocator.empty_cache();
    const PinnedStats stats = allocator.stats();
    EXPECT_EQ(stats.in_use_bytes + stats.pending_bytes + stats.cached_bytes, 0);
    EXPECT_EQ(stats.hits + stats.misses, 1500);
  });
}

}  // namespace
}  // namespace cuev::test
