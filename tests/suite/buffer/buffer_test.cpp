#include <sys/resource.h>

#include "driver/api.hpp"
#include "tests/harness/fixtures.hpp"

namespace cuev::test {
namespace {

class BufferTest : public ModeTest {};
INSTANTIATE_TEST_SUITE_P(, BufferTest, testing::Values(Mode::Host, Mode::Counter), mode_name);

TEST_P(BufferTest, StartsZeroedAndOutlivesItsKilledMaker) {
  constexpr std::size_t bytes = (std::size_t{3} << 20) + 8;
  const auto last_word = [](const SharedBuffer& buffer) {
    return static_cast<char*>(buffer.data()) + bytes - 8;
  };
  const Signal written;
  auto maker = fork_process([&] {
    const auto memory = create_memory(bytes);
    auto stream = make_stream();
    stream.store(memory.data(), 42);
    stream.finish();
    written.raise();
    wait_to_be_killed();
  });
  const auto memory = client.open_buffer("memory", kLongTimeout);
  EXPECT_EQ(memory.size(), bytes);
  EXPECT_EQ(memory.name(), "memory");
  EXPECT_EQ(memory.device().has_value(), on_gpu());
  written.await();
  maker.kill();
  in_process([&] {
    auto stream = make_stream();
    const auto& first = stream.load(memory.data());
    const auto& last = stream.load(last_word(memory));
    stream.finish();
    EXPECT_EQ(first, 42);
    EXPECT_EQ(last, 0);
  });
}

TEST_P(BufferTest, ImpossibleSizesAreRefused) {
  EXPECT_THROW(create_memory(0), InvalidArgument);
  EXPECT_THROW(create_memory(std::size_t{1} << 45), LimitExceeded);
  EXPECT_THROW(create_memory(SIZE_MAX), LimitExceeded);
  EXPECT_EQ(create_memory(1).size(), 1);
}

using HostBufferTest = DaemonTest;

TEST_F(HostBufferTest, KeepExistOkAndTokensWorkAsForEvents) {
  *static_cast<char*>(client.create_buffer("kept", 8, host, {.keep = true}).data()) = 'x';
  EXPECT_THROW(static_cast<void>(client.create_buffer("kept", 9, host, {.exist_ok = true})), AlreadyExists);
  const Token token = client.create_buffer("kept", 8, host, {.exist_ok = true}).share();
  client.remove("kept");
  EXPECT_THAT([&] { return client.open_event(token); }, fails_with<InvalidArgument>("open_buffer"));
  auto buffer = client.open_buffer(token);
  EXPECT_EQ(*static_cast<char*>(buffer.data()), 'x');
  buffer.close();
  EXPECT_THROW(static_cast<void>(buffer.data()), Closed);
  EXPECT_THROW(static_cast<void>(client.open_buffer(token)), NotFound);
  EXPECT_THAT(read_file("/proc/self/maps"), testing::Not(testing::HasSubstr("cuev-buffer")));
}

TEST_F(HostBufferTest, RunningOutOfDescriptorsIsAnErrorThatPasses) {
  in_process([&] {
    std::vector<SharedBuffer> buffers;
    const rlimit few{64, 64};
    ASSERT_EQ(::setrlimit(RLIMIT_NOFILE, &few), 0);
    const auto create_many = [&] {
      while (buffers.size() < 100)
        buffers.push_back(client.create_buffer(std::to_string(buffers.size()), 8, host));
    };
    EXPECT_THAT(create_many, fails_with<LimitExceeded>("ulimit"));
    const std::string failed = std::to_string(buffers.size());
    buffers.clear();
    EXPECT_NE(client.create_buffer(failed, 8, host).data(), nullptr);
  });
}

using CudaBufferTest = CudaTest;

TEST_F(CudaBufferTest, ClosingLeavesMemoryMappedForQueuedCopies) {
  const auto kept = client.create_buffer("gpu", 4096, Device::ordinal(0));
  in_process([&] {
    TestStream stream(0);
    auto gpu = client.open_buffer("gpu");
    auto pinned = client.create_buffer("pinned", 8, host);
    EXPECT_THROW(gpu.pin(), InvalidArgument);
    auto* source = static_cast<std::uint64_t*>(pinned.data());
    *source = 42;
    pinned.pin();
    pinned.pin();
    EXPECT_EQ(pinned.data(), source);
    CUdeviceptr registered = 0;
    driver::cuda().host_get_device_pointer(&registered, source, 0);

    const Signal gate;
    const auto target = reinterpret_cast<CUdeviceptr>(gpu.data());
    const void* cell = kept.data();
    stream.hold_until(gate);
    driver::cuda().upload(target, source, sizeof *source, stream.get());
    gpu.close();
    pinned.close();
    EXPECT_TRUE(stream.is_held_up());
    gate.raise();
    const auto& value = stream.load(cell);
    stream.finish();
    EXPECT_EQ(value, 42);
    wait_until("the unmapping",
               [] { return read_file("/proc/self/maps").find("cuev-buffer") == std::string::npos; });
  });
}

}  // namespace
}  // namespace cuev::test
