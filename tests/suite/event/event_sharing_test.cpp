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
    TestStream stream(0);
    void* cell = memory.data();
    const Event event({.interprocess = true});
    *handle = event.ipc_handle();
    EXPECT_THAT([&] { return Event::from_ipc_handle(gpu, *handle); },
                fails_with<InvalidArgument>("this process made it"));
    stream.hold_until(gate);
    stream.store(cell, 42);
    event.record(stream.get());
    recorded.raise();
    done.await();
  });
  in_process([&] {
    TestStream stream(0);
    void* cell = memory.data();
    recorded.await();
    const auto event = Event::from_ipc_handle(gpu, *handle, {.blocking = true});
    EXPECT_TRUE(event.options().interprocess);
    EXPECT_EQ(event.ipc_handle(), *handle);
    EXPECT_FALSE(event.query());
    const auto& control = stream.load(cell);
    stream.finish();
    event.block(stream.get());
    const auto& value = stream.load(cell);
    EXPECT_TRUE(stream.is_held_up());
    gate.raise();
    event.synchronize();
    stream.finish();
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
      TestStream stream(0);
      void* cell = memory.data();
      PinnedAllocator allocator;
      auto* source = new (allocator.allocate(8)) std::uint64_t{0};
      const auto ready = Event::from_ipc_handle(gpu, shared.ipc_handle(), {.external = true});
      const Graph graph(stream, [&] {
        driver::cuda().upload(reinterpret_cast<CUdeviceptr>(cell), source, 8, stream.get());
        ready.record(stream.get());
      });
      for (std::uint64_t round = 0; round < kReplays; ++round) {
        *source = round + 1;
        stream.hold_until(gates.at(round));
        graph.replay();
        launched.at(round).raise();
        read.at(round).await();
        stream.finish();
      }
    });
    in_process([&] {
      TestStream stream(0);
      void* cell = memory.data();
      const auto ready = Event::from_ipc_handle(gpu, shared.ipc_handle());
      const std::uint64_t* value = nullptr;
      const Graph graph(stream, [&] {
        if (consumer_waits) ready.block(stream.get());
        value = &stream.load(cell);
      });
      for (std::uint64_t round = 0; round < kReplays; ++round) {
        launched.at(round).await();
        graph.replay();
        if (consumer_waits) EXPECT_TRUE(stream.is_held_up());
        if (!consumer_waits) stream.finish();
        gates.at(round).raise();
        stream.finish();
        EXPECT_EQ(*value, consumer_waits ? round + 1 : round);
        ready.synchronize(kLongTimeout);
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
    TestStream stream(0);
    const Event event({.external = true});
    const Graph graph(stream, [&] { event.record(stream.get()); });
    EXPECT_TRUE(event.query());
    stream.hold_until(gates[0]);
    graph.replay();
    EXPECT_FALSE(event.query());
    gates[0].raise();
    event.synchronize(kLongTimeout);

    stream.hold_until(gates[1]);
    event.record(stream.get());
    EXPECT_FALSE(event.query());
    gates[1].raise();
    stream.finish();
  });
}

TEST_F(CudaEventGraphTest, ExternalWaitMayBeCapturedBeforeAnyRecord) {
  in_process([] {
    const Signal gate;
    TestStream recording(0);
    TestStream waiting(0);
    const Event event({.external = true});
    event.block(waiting.get());
    EXPECT_FALSE(event.is_created());
    const Graph graph(waiting, [&] { event.block(waiting.get()); });
    recording.hold_until(gate);
    event.record(recording.get());
    graph.replay();
    EXPECT_TRUE(waiting.is_held_up());
    gate.raise();
    waiting.finish();
  });
}

TEST_F(CudaEventGraphTest, CreatingAndDestroyingEventsDoesNotSpoilACapture) {
  in_process([] {
    TestStream stream(0);
    const std::uint64_t* value = nullptr;
    PinnedAllocator allocator;
    auto* cell = new (allocator.allocate(8)) std::uint64_t{42};
    const Graph graph(stream, [&] {
      const Event inner;
      inner.record(stream.get());
      inner.block(stream.get());
      allocator.deallocate(allocator.allocate(1 << 22));
      value = &stream.load(cell);
    });
    graph.replay();
    stream.finish();
    EXPECT_EQ(*value, 42);
  });
}

}  // namespace
}  // namespace cuev::test
