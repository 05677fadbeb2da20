#include <thread>

#include <thread>
#include "driver/api.hpp"

#include "tests/harness/fixtures.hpp"

namespace cuev::test {
namespace {

class ForkTest : public ModeTest {};
CUEV_IN_EVERY_MODE(ForkTest);

TEST_P(ForkTest, ParentCreatesWithoutStartingCudaAndChildrenInherit) {
  const auto event = create("event");
  const auto memory = create_memory();
  EXPECT_FALSE(driver::started());
  in_process([&] {
    auto stream = make_stream();
    stream.store(memory.data(), 42);
    stream.record(event);
    EXPECT_EQ(driver::started(), on_gpu());
  });
  in_process([&] {
    auto stream = make_stream();
    stream.block(event, Ticket{1});
    const auto& value = stream.load(memory.data());
    stream.finish();
    EXPECT_EQ(value, 42);
  });
}

class StreamForkTest : public ModeTest {};
CUEV_ON_STREAMS(StreamForkTest);

TEST_P(StreamForkTest, ChildForkedAfterCudaStartedCanWaitButNotUseStreams) {
  in_process([&] {
    auto event = create("event");
    const auto stream = make_stream();
    stream.record(event);
    in_process([&] {
      event.synchronize(Ticket{1}, kLongTimeout);
      EXPECT_THAT([&] { stream.record(event); }, fails_with<CudaError>("forked after CUDA started"));
      EXPECT_THAT([&] { stream.block(event, Ticket{1}); },
                  fails_with<CudaError>("forked after CUDA started"));
      event.close();
    });
    event.synchronize(stream.record(event), kLongTimeout);
    EXPECT_EQ(event.completed(), Ticket{2});
  });
}

using HostForkTest = DaemonTest;

TEST_F(HostForkTest, ChildsDestructorsLeaveTheParentsOpeningsAlone) {
  std::optional event = client.create_counter("event", {.recorder = true});
  std::optional memory = client.create_buffer("memory", 8, host);
  *static_cast<char*>(memory->data()) = 'x';
  in_process([&] {
    event.reset();
    memory.reset();
  });
  EXPECT_FALSE(client.open_event("event", 0s).query());
  EXPECT_EQ(*static_cast<char*>(client.open_buffer("memory", 0s).data()), 'x');
}

TEST_F(HostForkTest, InheritedEventThatHasGoneIsClosedEvenIfItsNameIsBack) {
  auto event = client.create_counter("event");
  const Signal replaced;
  auto child = fork_process([&] {
    replaced.await();
    EXPECT_THAT([&] { event.record(host); }, fails_with<Closed>("\"event\"", "fork"));
  });
  event = client.create_counter("other");
  const auto fresh = client.create_counter("event");
  replaced.raise();
  child.expect_success();
  EXPECT_FALSE(fresh.query());
}

TEST_F(HostForkTest, ForkWhileOtherThreadsAreInsideTheLibrary) {
  const auto event = client.create_counter("event", {.recorder = true});
  const std::jthread busy([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) client.create_counter().record(host);
  });
  for (int i = 0; i < 50; ++i) {
    in_process([&] {
      const std::jthread rival([&] { event.record(host); });
      event.record(host);
    });
  }
  EXPECT_EQ(event.completed(), Ticket{100});
}

TEST(DeviceForkTest, ChildForkedWhileAThreadCountsGpusCanCountThem) {
  const int count = Device::count();
  const std::jthread busy([](const std::stop_token& stop) {
    while (!stop.stop_requested()) Device::count();
  });
  for (int round = 0; round < 50; ++round) in_process([&] { EXPECT_EQ(Device::count(), count); });
}

}  // namespace
}  // namespace cuev::test
