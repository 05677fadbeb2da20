#include <thread>

#include "driver/gpus.hpp"
#include "tests/harness/fixtures.hpp"

namespace cuev::test {
namespace {

using driver::cuda;

void see_only(const char* gpus) { apply({{"CUDA_VISIBLE_DEVICES", gpus}}); }

class DevicesTest : public ModeTest {};
CUEV_ON_STREAMS(DevicesTest);

TEST_P(DevicesTest, ProcessThatSeesNoGpuCanStillWait) {
  const auto event = create("event");
  in_process([&] { make_stream().record(event); });
  const Device gpu = Device::ordinal(0);
  in_process([&] {
    see_only("");
    EXPECT_EQ(Device::count(), 0);
    EXPECT_EQ(gpu.visible_ordinal(), std::nullopt);
    EXPECT_THAT([] { Device::ordinal(0); }, fails_with<InvalidArgument>("CUDA_VISIBLE_DEVICES"));
    EXPECT_TRUE(event.query());
    EXPECT_THROW(event.record(nullptr), CudaError);
  });
}

TEST_P(DevicesTest, CallsLeaveTheThreadsContextAsItWas) {
  in_process([&] {
    const auto event = create("event");
    const auto memory = create_memory();
    const auto stream = make_stream();
    std::jthread([&] {
      EXPECT_NE(memory.data(), nullptr);
      client.create_buffer({}, 4096, host).pin();
      stream.block(event, stream.record(event));
      EXPECT_EQ(driver::current_context(), nullptr);
    }).join();

    CUcontext own = nullptr;
    cuda().ctx_create(&own, nullptr, 0, 0, 0);
    stream.block(event, stream.record(event));
    EXPECT_EQ(driver::current_context(), own);
  });
}

TEST_P(DevicesTest, StreamOfAnotherContextBlocksButRecordsOnlyCounters) {
  const auto event = create("event");
  const Signal gate;
  auto recorder = fork_gated_recorder(event, gate);
  in_process([&] {
    driver::start();
    CUcontext own = nullptr;
    cuda().ctx_create(&own, nullptr, 0, 0, 0);
    event.block(nullptr, Ticket{1}, kLongTimeout);
    EXPECT_EQ(cuda().stream_query.unchecked(nullptr), CUDA_ERROR_NOT_READY);
    gate.raise();
    cuda().stream_synchronize(nullptr);
    EXPECT_TRUE(event.query(Ticket{1}));
    if (GetParam() == Mode::Ipc) {
      EXPECT_THAT([&] { event.record(nullptr); }, fails_with<InvalidArgument>("primary context"));
    } else {
      event.synchronize(event.record(nullptr), kLongTimeout);
    }
    EXPECT_FALSE(driver::primary_is_active(0));
  });
  recorder.expect_success();
}

class TwoGpuTest : public ModeTest {
 protected:
  void SetUp() override {
    if (Device::count() < 2) GTEST_SKIP() << "this needs two GPUs";
  }
};
CUEV_ON_STREAMS(TwoGpuTest);

TEST_P(TwoGpuTest, EachProcessFindsTheGpuByItsOwnNumberAndTouchesNoOther) {
  const auto event = create("event");
  const auto memory = create_memory();
  const Device gpu = Device::ordinal(0);
  const Signal gate;
  auto producer = fork_process([&] {
    see_only("1,0");
    EXPECT_EQ(gpu.visible_ordinal(), 1);
    TestStream stream(1);
    void* cell = memory.data();
    stream.hold_until(gate);
    stream.store(cell, 42);
    stream.record(event);
    stream.finish();
    EXPECT_FALSE(driver::primary_is_active(0));
  });
  in_process([&] {
    see_only("0,1");
    TestStream stream(0);
    stream.block(event, Ticket{1});
    const auto& value = stream.load(memory.data());
    EXPECT_TRUE(stream.is_held_up());
    gate.raise();
    stream.finish();
    EXPECT_EQ(value, 42);
    EXPECT_FALSE(driver::primary_is_active(1));
  });
  producer.expect_success();
}

TEST_P(TwoGpuTest, ProcessWithTheGpuHiddenCanBlockButNotMapIt) {
  const auto event = create("event");
  const auto memory = create_memory();
  const std::string hidden = Device::ordinal(0).uuid();
  const Signal gate;
  auto producer = fork_gated_recorder(event, gate);
  in_process([&] {
    see_only("1");
    const TestStream stream(0);
    EXPECT_THAT([&] { return memory.data(); }, fails_with<InvalidArgument>(hidden, "CUDA_VISIBLE_DEVICES"));
    stream.block(event, Ticket{1});
    EXPECT_TRUE(stream.is_held_up());
    gate.raise();
    stream.finish();
    if (GetParam() == Mode::Ipc) {
      EXPECT_THAT([&] { stream.record(event); },
                  fails_with<InvalidArgument>(hidden, Device::ordinal(0).uuid()));
    } else {
      EXPECT_EQ(stream.record(event), Ticket{2});
    }
  });
  producer.expect_success();
}

using CudaDevicesTest = CudaTest;

TEST_F(CudaDevicesTest, DefaultDeviceIsTheCurrentContexts) {
  const int last = Device::count() - 1;
  const Device expected = Device::ordinal(last);
  in_process([&] {
    const TestStream stream(last);
    EXPECT_EQ(client.create_event().device(), expected);
    EXPECT_EQ(Device::ordinal(last), expected);
  });
}

TEST_F(CudaDevicesTest, WithNoContextNullMeansTheIpcEventsGpuAndNothingForACounter) {
  const int last = Device::count() - 1;
  const auto event = client.create_event("event", Device::ordinal(last));
  in_process([&] {
    EXPECT_THAT([&] { client.create_counter().record(nullptr); },
                fails_with<InvalidArgument>("cudaSetDevice"));
    event.synchronize(event.record(nullptr), kLongTimeout);
    EXPECT_EQ(driver::current_context(), nullptr);
    EXPECT_EQ(driver::primary_is_active(0), last == 0);
  });
}

TEST_F(CudaDevicesTest, GpuThatNobodyCanSeeIsNamed) {
  const Device gpu = Device::from_uuid("GPU-00000000-0000-0000-0000-000000000000");
  EXPECT_THAT([&] { return client.create_event("event", gpu); },
              fails_with<InvalidArgument>(gpu.uuid(), "not visible to this process"));
  EXPECT_THROW(Device::from_uuid("GPU-1"), InvalidArgument);
  EXPECT_THROW(Device::ordinal(-1), InvalidArgument);
}

TEST_F(CudaDevicesTest, IpcEventBeyondTheDriversLimitPointsToCounters) {
  std::vector<SharedEvent> events;
  while (events.size() < 4096) events.push_back(client.create_event());
  EXPECT_THAT([&] { return client.create_event(); }, fails_with<LimitExceeded>("4096", "counter"));
  EXPECT_EQ(client.create_counter().record(host), Ticket{1});
  events.pop_back();
  events.push_back(client.create_event());
  in_process([&] { events.back().synchronize(TestStream(0).record(events.back()), kLongTimeout); });
}

// Destroying the driver's event instead would hang the daemon's worker on the 4,096th create.
TEST_F(CudaDevicesTest, IpcEventThatCanNeverCompleteOnlyCostsItsPlace) {
  std::vector<SharedEvent> events;
  events.push_back(client.create_event());
  const Signal never;
  const Signal recorded;
  auto recorder = fork_process([&] {
    TestStream stream(0);
    CUevent raw = nullptr;
    cuda().ipc_open_event_handle(&raw, events[0].ipc_handle());
    stream.hold_until(never);
    cuda().event_record(raw, stream.get());
    recorded.raise();
    wait_to_be_killed();
  });
  recorded.await();
  recorder.kill();
  wait_until("the death to be noticed", [&] { return daemon.openings() == 1; });
  events.clear();
  while (events.size() < 4095) events.push_back(client.create_event());
  EXPECT_THAT([&] { return client.create_event(); }, fails_with<LimitExceeded>("1 broken"));
  EXPECT_EQ(daemon.stop(), 0);
}

// Only the simulated driver can be made to lack something.
using SimulatedDevicesTest = CudaTest;

TEST_F(SimulatedDevicesTest, HelperThatDiesDoesNotMeanThatThereIsNoGpu) {
  in_process([] {
    test::apply({{"CUDA_VISIBLE_DEVICES", "1"}, {"CUEV_SIM_CRASHES", "1"}});
    EXPECT_THAT([] { Device::count(); }, fails_with<CudaError>("signal 9"));
    test::apply({{"CUEV_SIM_CRASHES", {}}});
    EXPECT_EQ(Device::count(), 1);
  });
}

TEST_F(SimulatedDevicesTest, MissingCapabilitiesAreNamed) {
  const auto lacking = [](CUdevice_attribute attribute) {
    return Environment{{"CUEV_SIM_LACKS", std::to_string(attribute)}};
  };
  const Daemon no_events({}, lacking(CU_DEVICE_ATTRIBUTE_IPC_EVENT_SUPPORTED));
  EXPECT_THAT([&] { return no_events.connect().create_event(); },
              fails_with<CudaError>("interprocess events"));
  const Daemon no_export({}, lacking(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED));
  EXPECT_THAT([&] { return no_export.connect().create_buffer({}, 1, Device::ordinal(0)); },
              fails_with<CudaError>("descriptor"));
  in_process([&] {
    test::apply(lacking(CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS));
    EXPECT_THAT([&] { TestStream(0).record(client.create_counter()); },
                fails_with<CudaError>("64-bit stream"));
  });
}

}  // namespace
}  // namespace cuev::test
