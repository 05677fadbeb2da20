#include <csignal>
#include <future>
#include <mutex>

#include "client/base/background_thread.hpp"
#include "client/base/callback.hpp"
#include "client/base/spin_lock.hpp"
#include "support/format.hpp"
#include "tests/harness/processes.hpp"

namespace cuev::test {
namespace {

TEST(SpinLockTest, LetsOneThreadInAtATime) {
  detail::SpinLock lock;
  int count = 0;
  const auto add = [&] {
    for (int i = 0; i < 50'000; ++i) {
      const std::lock_guard guard(lock);
      ++count;
    }
  };
  std::thread other(add);
  add();
  other.join();
  EXPECT_EQ(count, 100'000);
  EXPECT_TRUE(lock.try_lock());
  EXPECT_FALSE(lock.try_lock());
}

TEST(BackgroundThreadTest, TakesNoSignalsAndLeavesTheCallersMaskAlone) {
  const auto blocks_sigint = [] {
    sigset_t mask;
    ::pthread_sigmask(SIG_BLOCK, nullptr, &mask);
    return ::sigismember(&mask, SIGINT) == 1;
  };
  const bool before = blocks_sigint();
  std::packaged_task task(blocks_sigint);
  auto in_thread = task.get_future();
  detail::start_background_thread("test", std::move(task));
  EXPECT_TRUE(in_thread.get());
  EXPECT_EQ(blocks_sigint(), before);
}

TEST(CallbackTest, WhatItThrowsIsLoggedAsPlainText) {
  testing::internal::CaptureStderr();
  detail::call_contained(
      "an on_test", [](int code) { throw std::runtime_error(support::format("bad\n{}", code)); }, 7);
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "cuev: an on_test callback threw: bad\\n7\n");
}

}  // namespace
}  // namespace cuev::test
