#include <fcntl.h>
#include <sys/wait.h>

#include <csignal>

#include "tests/harness/detached.hpp"
#include "tests/harness/fixtures.hpp"

namespace cuev::test {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;
using testing::Not;

class AutostartTest : public DetachedTest {
 protected:
  std::string daemon_file(const std::string& name) {
    return "/proc/" + std::to_string(daemon_pid()) + "/" + name;
  }

  static void keep_it_running(const Client& client) { client.create_counter("kept", {.keep = true}).close(); }
};

TEST_F(AutostartTest, SixteenClientsAtOnceShareOneDaemon) {
  const Signal go;
  std::vector<Child> clients;
  while (clients.size() < 16) {
    clients.push_back(fork_process([&] {
      go.await();
      connect().create_counter("shared", {.keep = true, .exist_ok = true}).record(host);
    }));
  }
  go.raise();
  for (auto& client : clients) client.expect_success();
  EXPECT_EQ(Client::connect({.socket = socket}).open_event("shared", 0s).completed(), Ticket{16});
}

TEST_F(AutostartTest, DaemonInheritsNothingOfItsStarter) {
  in_process([&] {
    const support::UniqueFd inheritable(::open((folder / "inherited").c_str(), O_CREAT | O_WRONLY, 0600));
    std::signal(SIGTERM, SIG_IGN);
    keep_it_running(connect({{"CUDA_VISIBLE_DEVICES", "1"}}));
    EXPECT_LT(::waitpid(-1, nullptr, WNOHANG), 0) << "the daemon must not be the client's child";
  });
  EXPECT_EQ(::getsid(daemon_pid()), daemon_pid());
  EXPECT_THAT(read_file(daemon_file("environ")), Not(HasSubstr("CUDA_VISIBLE_DEVICES")));
  EXPECT_THAT(read_file(daemon_file("cmdline")), HasSubstr("--idle-exit"));
  EXPECT_EQ(fs::read_symlink(daemon_file("cwd")), "/");
  for (const char* fd : {"fd/0", "fd/1", "fd/2"}) EXPECT_EQ(fs::read_symlink(daemon_file(fd)), "/dev/null");
  for (const auto& fd : fs::directory_iterator(daemon_file("fd"))) {
    std::error_code closed_meanwhile;
    EXPECT_THAT(fs::read_symlink(fd, closed_meanwhile).native(), Not(HasSubstr("inherited")));
  }
}

TEST_F(AutostartTest, UnderSlurmTheDaemonKeepsTheJobsGpus) {
  in_process([&] { keep_it_running(connect_in_step(0, {{"CUDA_VISIBLE_DEVICES", "1"}})); });
  EXPECT_THAT(read_file(daemon_file("environ")), HasSubstr("CUDA_VISIBLE_DEVICES=1"));
}

TEST_F(AutostartTest, ClientThatCatchesTheDaemonLeavingStartsAnother) {
  in_process([&] {
    const auto client = connect();
    for (int round = 0; round < 10; ++round) {
      const pid_t leaving = daemon_pid();
      ::kill(leaving, SIGTERM);
      // The first of these may still reach the old daemon.
      wait_until("a new daemon", [&] {
        EXPECT_EQ(client.create_counter().record(host), Ticket{1});
        return listener_of(socket).value_or(leaving) != leaving;
      });
    }
  });
}

// Or `nsys profile`, which waits for it, would stall for a minute.
TEST_F(AutostartTest, DaemonLeavesSoonAfterItsLastClientAndLeavesOnlyTheFolder) {
  in_process([&] { connect().create_counter().close(); });
  const support::Deadline half_a_minute(30s);
  wait_until("the daemon to end", [] { return ::waitpid(-1, nullptr, WNOHANG) < 0; });
  EXPECT_FALSE(half_a_minute.passed());
  EXPECT_TRUE(fs::is_empty(fs::path(socket).parent_path()));
}

TEST_F(AutostartTest, FailureToStartComesWithItsReason) {
  socket = folder / "missing/too/cuevd.sock";
  in_process(
      [&] { EXPECT_THAT([&] { return connect(); }, fails_with<DaemonLost>("cannot create the folder")); });
}

TEST_F(AutostartTest, CanBeTurnedOff) {
  EXPECT_THAT([&] { return Client::connect({.socket = socket, .timeout = 20ms}); },
              fails_with<DaemonLost>(socket, "CUEV_AUTOSTART"));
  EXPECT_TRUE(fs::is_empty(folder.path()));
}

TEST_F(AutostartTest, PathTooLongForASocketIsRefused) {
  EXPECT_THAT([&] { return Client::connect({.socket = folder / std::string(120, 'x')}); },
              fails_with<InvalidArgument>("107 bytes"));
}

}  // namespace
}  // namespace cuev::test
