#include "proto/liveness.hpp"

#include <csignal>

#include "tests/harness/daemon.hpp"

namespace cuev::test {
namespace {

TEST(LivenessTest, ProcessLockEndsWithTheProcessAndFamilyLockWithItsLastChild) {
  const auto table = support::create_sealed_memory("table", 4096);
  const Shared<std::atomic<pid_t>> grandchild;
  auto client = fork_process([&] {
    const auto own = proto::open_for_client(table.get(), 5);
    proto::take_process_lock(own.get(), 5);
    if (const pid_t pid = ::fork(); pid != 0) *grandchild = pid;
    ::alarm(120);
    wait_to_be_killed();
  });
  wait_until("the fork", [&] { return *grandchild != 0; });
  EXPECT_TRUE(proto::process_is_alive(table.get(), 5));
  EXPECT_FALSE(proto::process_is_alive(table.get(), 6));
  client.kill();
  EXPECT_FALSE(proto::process_is_alive(table.get(), 5));
  EXPECT_TRUE(proto::family_is_alive(table.get(), 5));
  end_adopted(*grandchild, SIGKILL);
  EXPECT_FALSE(proto::family_is_alive(table.get(), 5));
}

}  // namespace
}  // namespace cuev::test
