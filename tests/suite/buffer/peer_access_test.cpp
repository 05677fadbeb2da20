// GPUs as a cluster shows them, and memory that more than one of them uses.

#include <future>

#include "driver/gpus.hpp"
#include "support/format.hpp"
#include "support/text.hpp"
#include "tests/harness/fixtures.hpp"

namespace cuev::test {
namespace {

using driver::cuda;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

const std::string kFirst = "a0a0a0a0-a0a0-a0a0-a0a0-a0a0a0a0a0a0";
const std::string kSecond = "a1a1a1a1-a1a1-a1a1-a1a1-a1a1a1a1a1a1";

TEST(DeviceNameTest, MigInstanceIsTheGpuWithItsUuid) {
  EXPECT_EQ(Device::from_uuid("MIG-" + kFirst), Device::from_uuid("GPU-" + kFirst));
  EXPECT_EQ(Device::from_uuid("MIG-" + kFirst).uuid(), "GPU-" + kFirst);
  for (const std::string& bad : {std::string("MIG-"), "mig-" + kFirst, "MIG-GPU-" + kFirst + "/1/0"})
    EXPECT_THAT([&] { Device::from_uuid(bad); }, fails_with<InvalidArgument>(bad, "nvidia-smi -L"));
}

template <class Matcher>
void expect_gpus(const Environment& environment, const Matcher& expected) {
  in_process([&] {
    test::apply(environment);
    EXPECT_THAT(driver::visible_gpus(), expected) << testing::PrintToString(environment);
  });
}

TEST(SimulatedClusterTest, CgroupHidesAndRenumbersGpus) {
  const std::string second = "GPU-" + kSecond;
  expect_gpus({{"CUDA_VISIBLE_DEVICES", second + ",0"}}, ElementsAre(second, "GPU-" + kFirst));
  expect_gpus({{"CUEV_SIM_CGROUP", "1"}}, ElementsAre(second));
  expect_gpus({{"CUEV_SIM_CGROUP", "1"}, {"CUDA_VISIBLE_DEVICES", "0"}}, ElementsAre(second));
  expect_gpus({{"CUEV_SIM_CGROUP", "1"}, {"CUDA_VISIBLE_DEVICES", "1"}}, IsEmpty());
  expect_gpus({{"CUEV_SIM_CGROUP", "0"}, {"CUDA_VISIBLE_DEVICES", second}}, IsEmpty());
}

TEST(SimulatedClusterTest, ProcessSeesOneMigInstanceAndFindsItByName) {
  expect_gpus({{"CUEV_SIM_MIG", "1"}}, ElementsAre("GPU-" + kFirst));
  expect_gpus({{"CUEV_SIM_MIG", "1"}, {"CUDA_VISIBLE_DEVICES", "GPU-" + kSecond}}, IsEmpty());
  in_process([] {
    test::apply({{"CUEV_SIM_MIG", "1"}, {"CUDA_VISIBLE_DEVICES", "MIG-" + kSecond + ",MIG-" + kFirst}});
    EXPECT_EQ(Device::from_uuid("MIG-" + kSecond).visible_ordinal(), 0);
    EXPECT_EQ(Device::from_uuid("MIG-" + kFirst).visible_ordinal(), std::nullopt);
  });
}

TEST(SimulatedClusterTest, GpuIsExclusiveUnlessTheDriverSaysThatMpsSharesIt) {
  const TempFolder folder;
  const auto expect_exclusive = [](const Environment& environment, bool expected) {
    in_process([&] {
      test::apply(environment);
      driver::start();
      EXPECT_EQ(driver::is_exclusive(0), expected) << testing::PrintToString(environment);
      EXPECT_FALSE(driver::primary_is_active(0));
    });
  };
  expect_exclusive({}, false);
  expect_exclusive({{"CUEV_SIM_VERSION", "12000"}}, false);
  test::apply({{"CUEV_SIM_EXCLUSIVE", folder / ""}});
  expect_exclusive({}, true);
  expect_exclusive({{"CUEV_SIM_MPS", "1"}}, false);
  expect_exclusive({{"CUEV_SIM_MPS", "1"}, {"CUEV_SIM_VERSION", "12000"}}, true);
  test::apply({{"CUEV_SIM_EXCLUSIVE", {}}});
}

TEST(SimulatedClusterTest, ExclusiveGpuTakesOneProcessAtATime) {
  const TempFolder folder;
  const Signal taken;
  const Signal refused;
  const Signal released;
  const Signal over;
  auto first = fork_process([&] {
    test::apply({{"CUEV_SIM_EXCLUSIVE", folder / ""}});
    driver::start();
    {
      const driver::PrimaryContext context(0);
      taken.raise();
      refused.await();
    }
    released.raise();
    over.await();
  });
  in_process([&] {
    test::apply({{"CUEV_SIM_EXCLUSIVE", folder / ""}});
    driver::start();
    taken.await();
    CUcontext context = nullptr;
    EXPECT_EQ(cuda().primary_retain.unchecked(&context, 0), CUDA_ERROR_DEVICE_UNAVAILABLE);
    EXPECT_EQ(cuda().primary_retain.unchecked(&context, 1), CUDA_SUCCESS);
    refused.raise();
    released.await();
    EXPECT_EQ(cuda().primary_retain.unchecked(&context, 0), CUDA_SUCCESS);
  });
  over.raise();
  first.expect_success();
}

using CudaAllocationTest = CudaLocalTest;

constexpr std::size_t kBytes = 4 << 20;

void expect_zeroed(const support::UniqueFd& memory) {
  const driver::GpuMapping mapping(0, memory.get(), kBytes);
  TestStream stream(0);
  const auto& first = stream.load(reinterpret_cast<void*>(mapping.address()));
  const auto& last = stream.load(reinterpret_cast<void*>(mapping.address() + kBytes - 8));
  stream.finish();
  EXPECT_EQ(first, 0);
  EXPECT_EQ(last, 0);
}

TEST_F(CudaAllocationTest, AskingAndAllocatingLeaveNoContext) {
  in_process([] {
    driver::start();
    int mode = -1;
    cuda().device_get_attribute(&mode, CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, 0);
    EXPECT_TRUE(!driver::is_exclusive(0) || mode == CU_COMPUTEMODE_EXCLUSIVE_PROCESS) << "mode " << mode;
    EXPECT_FALSE(driver::primary_is_active(0));
    const auto memory = driver::allocate_shareable(0, kBytes);
    EXPECT_EQ(driver::current_context(), nullptr);
    EXPECT_FALSE(driver::primary_is_active(0));
    expect_zeroed(memory);
  });
}

TEST_F(CudaAllocationTest, WaitsForNoneOfTheProgramsStreams) {
  in_process([] {
    const Signal gate;
    TestStream stream(0);
    stream.hold_until(gate);
    cuda().stream_wait_value(nullptr, TestStream::reach(gate), 1, CU_STREAM_WAIT_VALUE_GEQ);
    auto memory = std::async(std::launch::async, [] { return driver::allocate_shareable(0, kBytes); });
    EXPECT_EQ(memory.wait_for(20s), std::future_status::ready) << "it waits for a stream that is held up";
    gate.raise();
    expect_zeroed(memory.get());
  });
}

TEST_F(CudaAllocationTest, SpoilsNoOtherThreadsCapture) {
  in_process([] {
    const TestStream stream(0);
    const Kernel kernel("empty");
    support::UniqueFd memory;
    const Graph graph(stream, [&] {
      kernel.launch(stream);
      memory = std::async(std::launch::async, [] { return driver::allocate_shareable(0, kBytes); }).get();
    });
    graph.replay();
    stream.finish();
    expect_zeroed(memory);
  });
}

TEST(SimulatedAllocationTest, IsFitForRdmaWhereTheDriverAllows) {
  const auto expect_name = [](const Environment& environment, const auto& expected) {
    in_process([&] {
      test::apply(environment);
      driver::start();
      const auto memory = driver::allocate_shareable(0, kBytes);
      EXPECT_THAT(std::filesystem::read_symlink(support::format("/proc/self/fd/{}", memory.get())).string(),
                  expected);
      expect_zeroed(memory);
    });
  };
  const auto attribute = std::to_string(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
  expect_name({}, HasSubstr("rdma"));
  expect_name({{"CUEV_SIM_LACKS", attribute}}, Not(HasSubstr("rdma")));
  expect_name({{"CUEV_SIM_REFUSES", "rdma"}}, Not(HasSubstr("rdma")));
}

class CudaPeerTest : public DaemonTest {
 protected:
  void SetUp() override {
    if (Device::count() < 2) GTEST_SKIP() << "this needs two GPUs";
  }

  [[nodiscard]] SharedBuffer gpu_buffer() { return client.create_buffer({}, 4096, Device::ordinal(0)); }

  [[nodiscard]] SharedBuffer pinned_buffer() {
    auto buffer = client.create_buffer({}, 4096, host);
    buffer.pin();
    return buffer;
  }

  static bool has_peer() { return std::ranges::count(driver::peers_of(0), 1) != 0; }

  static void expect_usable_from(int gpu, void* cell) {
    TestStream stream(gpu);
    stream.store(cell, 42);
    const auto& value = stream.load(cell);
    stream.finish();
    EXPECT_EQ(value, 42) << "on GPU " << gpu;
  }
};

TEST_F(CudaPeerTest, BufferWorksFromAPeerThatComesIntoUseLater) {
  in_process([&] {
    const auto buffer = gpu_buffer();
    void* cell = buffer.data();
    EXPECT_FALSE(driver::primary_is_active(1));
    if (has_peer()) expect_usable_from(1, cell);
  });
}

TEST_F(CudaPeerTest, BufferThatAPeerMapsWorksOnBothWhateverTheirNumbers) {
  const auto buffer = gpu_buffer();
  const std::string reversed = Device::ordinal(1).uuid() + "," + Device::ordinal(0).uuid();
  in_process([&] {
    test::apply({{"CUDA_VISIBLE_DEVICES", reversed}});
    const TestStream peer(0);
    expect_usable_from(1, buffer.data());
    if (has_peer()) expect_usable_from(0, buffer.data());
  });
}

TEST_F(CudaPeerTest, PinnedBufferAndCounterWorkFromASecondGpu) {
  in_process([&] {
    const TestStream first(0);
    const auto buffer = pinned_buffer();
    const auto counter = client.create_counter();
    first.record(counter);

    const TestStream second(1);
    CUdeviceptr word = 0;
    cuda().host_get_device_pointer(&word, buffer.data(), 0);
    second.raise(word);
    first.block(counter, second.record(counter));
    counter.synchronize(first.record(counter), kLongTimeout);
    EXPECT_EQ(*static_cast<const std::uint64_t*>(buffer.data()), 1);
  });
}

using SimulatedPeerTest = CudaPeerTest;

TEST_F(SimulatedPeerTest, PeerThatCannotHaveTheBufferDoesNotKeepItFromItsOwnGpu) {
  for (const Environment& environment :
       {Environment{{"CUEV_SIM_NO_PEERS", "1"}}, Environment{{"CUEV_SIM_REFUSES", "peers"}}}) {
    in_process([&] {
      test::apply(environment);
      const auto buffer = gpu_buffer();
      expect_usable_from(0, buffer.data());
      EXPECT_THAT([&] { expect_usable_from(1, buffer.data()); }, fails_with<CudaError>("faulted"));
    });
  }
}

// Unmapped too soon, the copy would crash the simulated driver.
TEST_F(SimulatedPeerTest, ClosedBufferStaysMappedForAnotherGpusQueuedWork) {
  for (const bool on_gpu : {true, false}) {
    in_process([&] {
      const TestStream first(0);
      auto buffer = on_gpu ? gpu_buffer() : pinned_buffer();
      const Signal gate;
      TestStream second(1);
      second.hold_until(gate);
      second.store(buffer.data(), 42);
      const auto& value = second.load(buffer.data());
      buffer.close();
      EXPECT_TRUE(second.is_held_up());
      gate.raise();
      second.finish();
      EXPECT_EQ(value, 42);
      wait_until("the unmapping", [&] {
        return read_file("/proc/self/maps").find(on_gpu ? "simulated-gpu" : "cuev-buffer") ==
               std::string::npos;
      });
    });
  }
}

}  // namespace
}  // namespace cuev::test
