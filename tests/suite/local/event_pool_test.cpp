#include <set>
#include <thread>

#include "tests/harness/allocations.hpp"
#include "tests/harness/fixtures.hpp"

namespace cuev::test {
namespace {

// How many CUDA events have been created, less those destroyed.
class LiveEvents {
 public:
  [[nodiscard]] int count() const { return count_; }

 private:
  std::atomic<int> count_{0};
  Subscription subscription_ = on_trace([this](const TraceEntry& entry) {
    if (entry.action == TraceAction::create) ++count_;
    if (entry.action == TraceAction::destroy) --count_;
  });
};

using CudaEventPoolTest = CudaLocalTest;

TEST_F(CudaEventPoolTest, DroppedEventComesBackWithoutAnAllocation) {
  in_process([] {
    const Device device = gpu();
    EventPool pool({.timing = true});
    CUevent first = *pool.get(device);
    const std::size_t before = allocations_on_this_thread();
    const auto again = pool.get(device);
    EXPECT_EQ(allocations_on_this_thread(), before);
    EXPECT_EQ(again->get(), first);
    EXPECT_TRUE(again->options().timing);
    EXPECT_NE(pool.get(device)->get(), first);
  });
}

TEST_F(CudaEventPoolTest, ReusedEventForgetsItsLastRecord) {
  in_process([] {
    const Signal gate;
    TestStream stuck(0);
    const TestStream idle(0);
    EventPool pool({.timing = true});
    stuck.hold_until(gate);
    pool.get(gpu())->record(stuck.get());
    const auto event = pool.get(gpu());
    EXPECT_TRUE(event->query());
    EXPECT_THROW(std::ignore = *event - *event, NotRecorded);
    event->block(idle.get());
    idle.finish();
    event->record_once(stuck.get());
    EXPECT_FALSE(event->query());
    gate.raise();
  });
}

TEST_F(CudaEventPoolTest, EmptyCacheAndThePoolsEndSpareEventsOnLoan) {
  in_process([] {
    const LiveEvents live;
    std::optional<EventPool> pool(std::in_place);
    auto loan = pool->get(gpu());
    pool->get(gpu()).reset();
    EXPECT_EQ(live.count(), 2);
    pool->empty_cache();
    EXPECT_EQ(live.count(), 1);
    pool->get(gpu()).reset();
    pool.reset();
    EXPECT_EQ(live.count(), 1);
    loan->record();
    loan->synchronize(kLongTimeout);
    loan.reset();
    EXPECT_EQ(live.count(), 0);
  });
}

TEST_F(CudaEventPoolTest, NoEventIsOnLoanToTwoThreads) {
  in_process([] {
    const LiveEvents live;
    const Device device = gpu();
    std::mutex mutex;
    std::set<CUevent> on_loan;
    {
      EventPool pool;
      const auto borrow = [&] {
        for (int round = 0; round < 2000; ++round) {
          const auto event = pool.get(device);
          std::unique_lock lock(mutex);
          EXPECT_TRUE(on_loan.insert(*event).second);
          lock.unlock();
          if (round % 100 == 0) pool.empty_cache();
          lock.lock();
          on_loan.erase(*event);
        }
      };
      const std::array threads{std::jthread(borrow), std::jthread(borrow), std::jthread(borrow)};
    }
    EXPECT_EQ(live.count(), 0);
  });
}

TEST_F(CudaEventPoolTest, ChildForkedWhileAThreadUsesThemCanDropAPoolAndAnAllocator) {
  in_process([] {
    const Device device = gpu();
    std::optional<EventPool> pool(std::in_place);
    std::optional<PinnedAllocator> allocator(std::in_place);
    auto loan = pool->get(device);
    void* block = allocator->allocate(1);
    const std::jthread busy([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        pool->get(device).reset();
        allocator->deallocate(allocator->allocate(1));
      }
    });
    for (int round = 0; round < 20; ++round) {
      in_process([&] {
        EXPECT_THAT([&] { return pool->get(device); }, fails_with<CudaError>("forked"));
        EXPECT_THAT([&] { return allocator->allocate(1); }, fails_with<CudaError>("forked"));
        allocator->deallocate(block);
        loan.reset();
        pool.reset();
        allocator.reset();
      });
    }
  });
}

TEST_F(CudaLocalTwoGpuTest, PoolKeepsEachGpusEventsApart) {
  in_process([] {
    EventPool pool;
    CUevent second = *pool.get(gpu(1));
    EXPECT_FALSE(driver::primary_is_active(0));
    EXPECT_EQ(pool.get(gpu(0))->device(), gpu(0));
    EXPECT_EQ(pool.get(gpu(1))->get(), second);
  });
}

}  // namespace
}  // namespace cuev::test
