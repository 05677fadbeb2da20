// Tests whose names end in /Counter or /Ipc, or start with Cuda, need a driver. CMake registers them twice:
// over the simulated driver, and over a real GPU. Those that start with Simulated, or with Gpu or Runtime,
// run over only one.
#pragma once

#include "support/text.hpp"
#include "tests/harness/daemon.hpp"
#include "tests/harness/test_stream.hpp"

namespace cuev::test {

// With the wrong name, a test would only ever be skipped.
inline int count_gpus() {
  if (support::environment("CUEV_TEST_LABEL") == "host")
    throw std::logic_error("this test needs a driver, so name its suite as tests/harness/fixtures.hpp says");
  return Device::count();
}

class DaemonTest : public testing::Test {
 protected:
  Daemon daemon;
  Client client = daemon.connect();
};

class CudaTest : public DaemonTest {
 protected:
  void SetUp() override {
    if (count_gpus() == 0) GTEST_SKIP() << "there is no GPU";
  }
};

// For what needs no daemon.
class CudaLocalTest : public testing::Test {
 protected:
  void SetUp() override {
    if (count_gpus() < gpus_needed()) GTEST_SKIP() << "this needs " << gpus_needed() << " GPU(s)";
  }
  [[nodiscard]] virtual int gpus_needed() const { return 1; }

  static Device gpu(int ordinal = 0) { return Device::ordinal(ordinal); }
};

class CudaLocalTwoGpuTest : public CudaLocalTest {
  [[nodiscard]] int gpus_needed() const override { return 2; }
};

enum class Mode { Host, Counter, Ipc };

inline std::string mode_name(const testing::TestParamInfo<Mode>& info) {
  return info.param == Mode::Host ? "Host" : info.param == Mode::Counter ? "Counter" : "Ipc";
}

class ModeTest : public DaemonTest, public testing::WithParamInterface<Mode> {
 protected:
  void SetUp() override {
    if (on_gpu() && count_gpus() == 0) GTEST_SKIP() << "there is no GPU";
  }

  static bool on_gpu() { return GetParam() != Mode::Host; }
  static TestStream make_stream() { return TestStream(on_gpu() ? std::optional(0) : std::nullopt); }

  SharedEvent create(OptionalName name, SharedEventOptions options = {}) {
    return GetParam() == Mode::Ipc ? client.create_event(name, Device::ordinal(0), options)
                                   : client.create_counter(name, options);
  }

  Channel create_channel(std::size_t slots, ChannelMode mode = ChannelMode::queue) {
    const ChannelOptions options{
        .slots = slots, .kind = GetParam() == Mode::Ipc ? EventKind::ipc : EventKind::counter, .mode = mode};
    return on_gpu() ? client.create_channel("channel", 100, Device::ordinal(0), options)
                    : client.create_channel("channel", 100, host, options);
  }

  SharedBuffer create_memory(std::size_t bytes = 4096) {
    return on_gpu() ? client.create_buffer("memory", bytes, Device::ordinal(0))
                    : client.create_buffer("memory", bytes, host);
  }
};

#define CUEV_IN_EVERY_MODE(Suite) \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values(Mode::Host, Mode::Counter, Mode::Ipc), mode_name)
#define CUEV_ON_STREAMS(Suite) \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values(Mode::Counter, Mode::Ipc), mode_name)

}  // namespace cuev::test
