// The process-local Event beyond its own streams: in other processes, and in graphs.
#include "tests/harness/fixtures.hpp"

namespace cuev::test {
namespace {

using CudaEventSharingTest = CudaTest;

TEST(IpcHandleTest, ConvertsToAndFromTheDriversType) {
  CUipcEventHandle native{};
  native.reserved[63] = 7;
  const IpcHandle handle = native;
  EXPECT_EQ(handle.bytes.back(), std::byte{7});
  const CUipcEventHandle back = handle;
  EXPECT_EQ(back.reserved[63], 7);
}

TEST_F(CudaEventSharingTest, HandleOrdersWorkInAnotherProcess) {
  const Device gpu = Device::ordinal(0);
  const auto memory = client.create_buffer({}, 8, gpu);
  const Shared<IpcHandle> handle;
  const Signal recorded;
  const Signal gate;
  const Signal done;
  auto producer = fork_process([&] {
    Lane lane(0);
    void* cell = memory.data();
    const Event event({.interprocess = true});
    *handle = event.ipc_handle();
    EXPECT_THAT([&] { return Event::from_ipc_handle(gpu, *handle); },
                fails_with<InvalidArgument>("this process made it"));
    lane.hold_until(gate);
    lane.store(cell, 42);
    event.record(lane.stream());
    recorded.raise();
    done.await();
  });
  in_process([&] {
    Lane lane(0);
    void* cell = memory.data();
    recorded.await();
    const auto event = Event::from_ipc_handle(gpu, *handle, {.blocking = true});
    EXPECT_TRUE(event.options().interprocess);
    EXPECT_EQ(event.ipc_handle(), *handle);
    EXPECT_FALSE(event.query());
    const auto& control = lane.load(cell);
    lane.finish();
    event.block(lane.stream());
    const auto& value = lane.load(cell);
    EXPECT_TRUE(lane.is_held_up());
    gate.raise();
    event.synchronize();
    lane.finish();
    EXPECT_EQ(control, 0);
    EXPECT_EQ(value, 42);
  });
  done.raise();
  producer.expect_success();
}

TEST_F(CudaEventSharingTest, HandleOfNoEventIsAnError) {
  in_process([] {
    EXPECT_THAT([] { return Event::from_ipc_handle(Device::ordinal(0), {}); },
                fails_with<CudaError>("must still exist"));
  });
}

// The producer's graph copies a value and records. The consumer's waits and reads it. Each replay of the
// first is held back until the consumer has looked.
class CudaGraphSignalTest : public CudaTest {
 protected:
  static constexpr std::uint64_t kReplays = 3;

  void run(bool consumer_waits) {
    const Device gpu = Device::ordinal(0);
    const auto shared = client.create_event("ready", gpu);
    const auto memory = client.create_buffer({}, 8, gpu);
    const std::array<Signal, kReplays> launched;
    const std::array<Signal, kReplays> gates;
    const std::array<Signal, kReplays> read;
    auto producer = fork_process([&] {
      Lane lane(0);
      void* cell = memory.data();
      PinnedAllocator allocator;
      auto* source = new (allocator.allocate(8)) std::uint64_t{0};
      const auto ready = Event::from_ipc_handle(gpu, shared.ipc_handle(), {.external = true});
      const Graph graph(lane, [&] {
        driver::cuda().upload(reinterpret_cast<CUdeviceptr>(cell), source, 8, lane.stream());
        ready.record(lane.stream());
      });
      for (std::uint64_t round = 0; round < kReplays; ++round) {
        *source = round + 1;
        lane.hold_until(gates.at(round));
        graph.replay();
        launched.at(round).raise();
        read.at(round).await();
        lane.finish();
      }
    });
    in_process([&] {
      Lane lane(0);
      void* cell = memory.data();
      const auto ready = Event::from_ipc_handle(gpu, shared.ipc_handle());
      const std::uint64_t* value = nullptr;
      const Graph graph(lane, [&] {
        if (consumer_waits) ready.block(lane.stream());
        value = &lane.load(cell);
      });
      for (std::uint64_t round = 0; round < kReplays; ++round) {
        launched.at(round).await();
        graph.replay();
        if (consumer_waits) EXPECT_TRUE(lane.is_held_up());
        if (!consumer_waits) lane.finish();
        gates.at(round).raise();
        lane.finish();
        EXPECT_EQ(*value, consumer_waits ? round + 1 : round);
        ready.synchronize(kPatience);
        read.at(round).raise();
      }
    });
    producer.expect_success();
    EXPECT_EQ(shared.issued(), Ticket{0});
  }
};

TEST_F(CudaGraphSignalTest, EveryReplaySignalsTheOtherProcess) { run(true); }

TEST_F(CudaGraphSignalTest, ControlWithoutTheWaitReadsTheOldValue) { run(false); }

using CudaEventGraphTest = CudaLocalTest;

TEST_F(CudaEventGraphTest, ExternalRecordIsANodeAndWorksOutsideACaptureToo) {
  in_process([] {
    const std::array<Signal, 2> gates;
    Lane lane(0);
    const Event event({.external = true});
    const Graph graph(lane, [&] { event.record(lane.stream()); });
    EXPECT_TRUE(event.query());
    lane.hold_until(gates[0]);
    graph.replay();
    EXPECT_FALSE(event.query());
    gates[0].raise();
    event.synchronize(kPatience);

    lane.hold_until(gates[1]);
    event.record(lane.stream());
    EXPECT_FALSE(event.query());
    gates[1].raise();
    lane.finish();
  });
}

TEST_F(CudaEventGraphTest, ExternalWaitMayBeCapturedBeforeAnyRecord) {
  in_process([] {
    const Signal gate;
    Lane recording(0);
    Lane waiting(0);
    const Event event({.external = true});
    event.block(waiting.stream());
    EXPECT_FALSE(event.is_created());
    const Graph graph(waiting, [&] { event.block(waiting.stream()); });
    recording.hold_until(gate);
    event.record(recording.stream());
    graph.replay();
    EXPECT_TRUE(waiting.is_held_up());
    gate.raise();
    waiting.finish();
  });
}

TEST_F(CudaEventGraphTest, CreatingAndDestroyingEventsDoesNotSpoilACapture) {
  in_process([] {
    Lane lane(0);
    const std::uint64_t* value = nullptr;
    PinnedAllocator allocator;
    auto* cell = new (allocator.allocate(8)) std::uint64_t{42};
    const Graph graph(lane, [&] {
      const Event inner;
      inner.record(lane.stream());
      inner.block(lane.stream());
      allocator.deallocate(allocator.allocate(1 << 22));
      value = &lane.load(cell);
    });
    graph.replay();
    lane.finish();
    EXPECT_EQ(*value, 42);
  });
}

}  // namespace
}  // namespace cuev::test
