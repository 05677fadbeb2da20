#include "daemon/gpu/gpu_worker.hpp"

#include <cuev/device.hpp>

#include "tests/harness/daemon.hpp"

namespace cuev::test {
namespace {

daemon::ResourcesPtr make_event(daemon::GpuWorker& worker) {
  const auto made = std::make_shared<std::promise<daemon::ResourcesPtr>>();
  auto result = made->get_future();
  worker.make({.kind = proto::Kind::ipc},
              [made](daemon::ResourcesPtr resources, const proto::Failure& /*failure*/) {
                made->set_value(std::move(resources));
              });
  return result.get();
}

TEST(CudaWorkerTest, ContextLivesFromTheFirstEventUntilSomeTimeAfterTheLast) {
  if (Device::count() == 0) GTEST_SKIP() << "there is no GPU";
  in_process([gpu = Device::ordinal(0).uuid()] {
    daemon::DriverFiles files;
    daemon::GpuWorker worker(gpu, 1ms, files);
    for (int life = 0; life < 2; ++life) {
      auto event = make_event(worker);
      ASSERT_NE(event, nullptr);
      make_event(worker);
      std::this_thread::sleep_for(50ms);  // many times the linger, for a release that must not happen
      EXPECT_TRUE(driver::primary_is_active(0));
      event.reset();
      wait_until("the release",
                 [] { return !driver::primary_is_active(0) && driver::files_of(::getpid()).empty(); });
    }
  });
}

}  // namespace
}  // namespace cuev::test
