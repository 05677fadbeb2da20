// The socket's folder: what is deleted there under a running daemon, and what is left there.
#include <fcntl.h>

#include <fstream>
#include <set>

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
  EXPECT_TRUE(fs::is_empty(folder));
}

// A bind mount holds the folder, and not its path.
TEST_F(SocketTest, AFolderThatAContainerHasMountedReachesTheNextDaemon) {
  const support::UniqueFd mounted(::open(fs::path(daemon.socket()).parent_path().c_str(), O_PATH));
  EXPECT_EQ(daemon.stop(), 0);
  const Successor next(daemon.socket());
  const std::string inside = "/proc/self/fd/" + std::to_string(mounted.get()) + "/cuevd.sock";
  EXPECT_EQ(Client::connect({.socket = inside, .timeout = 1s}).create_counter().record(host), Ticket{1});
}

TEST_F(SocketTest, ADaemonRemovesWhatKilledOnesLeftInItsFolderAndNothingElse) {
  const fs::path folder = fs::path(daemon.socket()).parent_path();
  std::ofstream(folder / "Cargo.lock") << "precious";
  std::ofstream(folder / "empty.lock").flush();
  for (const char* job : {"1.sock", "2.sock", "3.sock"}) {
    Program killed({built("cuevd"), "--socket", folder / job});
    wait_until("cuevd to listen", [&] { return listener_of(folder / job).has_value(); });
  }
  const Successor next(folder / "4.sock");
  std::set<std::string> left;
  for (const auto& entry : fs::directory_iterator(folder)) left.insert(entry.path().filename());
  EXPECT_THAT(left, testing::ElementsAre("4.sock", "4.sock.lock", "Cargo.lock", "cuevd.sock",
                                         "cuevd.sock.lock", "empty.lock"));
  EXPECT_EQ(listener_of(daemon.socket()), daemon.pid());
}

TEST_F(SocketTest, ASocketThatAnotherMachineHasOverNfsIsRefusedWithTheCause) {
  std::ofstream(daemon.socket() + ".lock") << "cuevd boot of-another-machine\n";
  Program second({built("cuevd"), "--socket", daemon.socket()});
  EXPECT_EQ(second.finish(), 1);
  EXPECT_THAT(second.err(), testing::HasSubstr("another machine has it; set CUEV_SOCKET"));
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
    EXPECT_THAT([&] { return own.open_event("new", kLongTimeout); },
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
