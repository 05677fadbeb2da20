// The socket or its folder is deleted under a running daemon.
#include "tests/harness/fixtures.hpp"

namespace cuev::test {
namespace {

namespace fs = std::filesystem;

using SocketTest = DaemonTest;

TEST_F(SocketTest, WhateverIsDeletedComesBackWithTheSameNames) {
  const auto event = client.create_counter("event");
  const std::string folder = fs::path(daemon.socket()).parent_path();
  for (const std::string& path : {daemon.socket(), daemon.socket() + ".lock", folder}) {
    daemon.pause();
    fs::remove_all(path);
    daemon.resume();
    in_process([&] { daemon.connect().open_event("event").record(host); });
    wait_until("the lock file", [&] { return fs::exists(daemon.socket() + ".lock"); });
  }
  EXPECT_EQ(event.completed(), Ticket{3});
  EXPECT_EQ(daemon.stop(), 0);
  EXPECT_FALSE(fs::exists(folder));
}

TEST(DisplacedTest, ADisplacedDaemonServesItsOwnClientsAndThenLeavesTheOtherAlone) {
  Daemon first;
  const Signal displaced;
  const Signal created;
  auto old_client = fork_process([&] {
    const auto own = first.connect();
    const auto event = own.create_counter("old");
    created.raise();
    displaced.await();
    EXPECT_EQ(own.open_event("old").record(host), Ticket{1});
    EXPECT_THAT([&] { return own.open_event("new", kPatience); },
                fails_with<InvalidArgument>("deleted", "restart"));
  });
  created.await();
  first.pause();
  fs::remove_all(fs::path(first.socket()).parent_path());
  Successor second(first.socket());
  displaced.raise();
  first.resume();
  old_client.expect_success();
  EXPECT_EQ(first.program().finish(), 0);
  EXPECT_EQ(listener_of(first.socket()), second.pid());
  EXPECT_TRUE(fs::exists(first.socket() + ".lock"));
}

}  // namespace
}  // namespace cuev::test
