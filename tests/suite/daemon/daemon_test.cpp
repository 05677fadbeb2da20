#include <fcntl.h>
#include <grp.h>

#include <fstream>

#include "tests/harness/fixtures.hpp"

namespace cuev::test {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

TEST(CommandLineTest, HelpAndVersion) {
  Program help({built("cuevd"), "--help"});
  EXPECT_EQ(help.finish(), 0);
  for (const char* flag : {"--socket", "--idle-exit", "--max-events", "65536", "--log-level", "--version"}) {
    EXPECT_THAT(help.out(), HasSubstr(flag));
  }
  Program version({built("cuevd"), "--version"});
  EXPECT_EQ(version.finish(), 0);
  EXPECT_EQ(version.out(), "cuevd " CUEV_VERSION "\n");
}

TEST(CommandLineTest, BadValuesAreNamed) {
  const TempFolder folder;
  for (const auto& [flag, value] : std::vector<std::pair<std::string, std::string>>{
           {"--max-events", "0"}, {"--idle-exit", "-1"}, {"--idle-exit", "soon"}, {"--log-level", "loud"}}) {
    Program daemon({built("cuevd"), "--socket", folder / "socket", flag, value});
    EXPECT_GT(daemon.finish(), 0);
    EXPECT_THAT(daemon.err(), HasSubstr(flag));
  }
}

TEST(CommandLineTest, FileInPlaceOfTheSocketIsLeftAlone) {
  const TempFolder folder;
  std::ofstream(folder / "notes") << "precious";
  Program daemon({built("cuevd"), "--socket", folder / "notes"});
  EXPECT_EQ(daemon.finish(), 1);
  EXPECT_THAT(daemon.err(), HasSubstr("not a socket"));
  EXPECT_EQ(read_file(folder / "notes"), "precious");
  EXPECT_FALSE(fs::exists(folder / "notes.lock"));
}

TEST(CommandLineTest, MaxEventsLimitsLiveEvents) {
  const Daemon daemon({"--max-events", "1"});
  const auto client = daemon.connect();
  auto event = client.create_counter();
  event.record(host);
  EXPECT_THAT([&] { return client.create_counter(); }, fails_with<LimitExceeded>("--max-events"));
  event.close();
  EXPECT_FALSE(client.create_counter().query());
}

TEST(CommandLineTest, IdleExitWaitsUntilNothingIsHeld) {
  Daemon daemon({"--idle-exit", "2"});
  auto event = daemon.connect().create_counter();
  EXPECT_EQ(daemon.program().process().wait(support::Deadline(2500ms)), std::nullopt);
  event.close();
  EXPECT_EQ(daemon.program().finish(), 0);
}

TEST(CommandLineTest, LogShowsNamesAsText) {
  Daemon daemon({"--log-level", "debug"});
  const auto event = daemon.connect().create_counter("{}%s\"\u2028");
  EXPECT_THAT(daemon.program().err(), HasSubstr(R"("{}%s\"\xe2\x80\xa8")"));
}

TEST_F(DaemonTest, SecondDaemonSaysSoAndLeavesTheFirstAlone) {
  Program second({built("cuevd"), "--socket", daemon.socket()});
  EXPECT_EQ(second.finish(), 1);
  EXPECT_THAT(second.err(), HasSubstr("already running"));
  EXPECT_EQ(listener_of(daemon.socket()), daemon.pid());
  EXPECT_TRUE(fs::exists(daemon.socket() + ".lock"));
}

TEST_F(DaemonTest, StoppedDaemonDelaysRequestsButNotRecords) {
  const auto event = client.create_counter("event");
  const auto hasty = Client::connect({.socket = daemon.socket(), .timeout = 50ms});
  daemon.pause();
  EXPECT_THAT([&] { return hasty.create_counter("late"); }, fails_with<TimeoutError>(daemon.socket()));
  event.synchronize(event.record(host));
  daemon.resume();
  EXPECT_EQ(client.create_counter("late").name(), "late");
}

TEST_F(DaemonTest, RequestThatTimedOutHasNoEffect) {
  const auto event = client.create_counter("event");
  const Token token = client.create_counter().share();
  const auto hasty = Client::connect({.socket = daemon.socket(), .timeout = 20ms});
  daemon.pause();
  EXPECT_THROW(static_cast<void>(hasty.open_event("event", {.recorder = true})), TimeoutError);
  EXPECT_THROW(static_cast<void>(hasty.open_event(token)), TimeoutError);
  EXPECT_THROW(static_cast<void>(hasty.create_counter("kept", {.keep = true})), TimeoutError);
  daemon.resume();
  EXPECT_FALSE(client.create_counter("kept").query());
  EXPECT_FALSE(client.open_event(token).query());
  EXPECT_FALSE(event.query());
}

TEST_F(DaemonTest, CallsTimeoutCoversReopeningAfterAFork) {
  const auto event = Client::connect({.socket = daemon.socket(), .timeout = {}}).create_counter();
  daemon.pause();
  in_process(
      [&] { EXPECT_THAT([&] { event.synchronize(10ms); }, fails_with<TimeoutError>("did not answer")); });
}

TEST_F(DaemonTest, ClientWithItsStandardDescriptorsClosedKeepsThemFree) {
  in_process([&] {
    for (const int fd : {0, 1, 2}) ::close(fd);
    const auto buffer = client.create_buffer({}, 8, host);
    for (const int fd : {0, 1, 2}) EXPECT_EQ(::fcntl(fd, F_GETFD), -1);
  });
}

TEST_F(DaemonTest, ClosesDoNotBlockOnAStoppedDaemon) {
  std::vector<SharedEvent> events;
  while (events.size() < 10'000) events.push_back(client.create_counter());
  daemon.pause();
  events.clear();
  daemon.resume();
  wait_until("every close to arrive", [&] { return daemon.openings() == 0; });
}

TEST_F(DaemonTest, ClientOfAnotherUserIsRefusedNamingBoth) {
  if (::geteuid() != 0) GTEST_SKIP() << "only root can become another user";
  constexpr uid_t other = 65534;
  const auto as_other_user = [&](const std::function<void()>& body) {
    in_process([&] {
      ASSERT_TRUE(::setgroups(0, nullptr) == 0 && ::setgid(other) == 0 && ::setuid(other) == 0);
      body();
    });
  };
  const auto expect_refusal = [&] {
    EXPECT_THAT([&] { return daemon.connect(); }, fails_with<InvalidArgument>("root (uid 0)", "uid 65534"));
  };
  fs::permissions(daemon.folder().path(), fs::perms::all);
  as_other_user(expect_refusal);  // by the folder's mode

  fs::permissions(fs::path(daemon.socket()).parent_path(), fs::perms::all);
  EXPECT_EQ(fs::status(daemon.socket()).permissions(), fs::perms::owner_read | fs::perms::owner_write);
  fs::permissions(daemon.socket(), fs::perms::all);
  as_other_user(expect_refusal);  // by the client's own check
  as_other_user([&] {             // by the daemon's
    RawClient raw(daemon.socket());
    const proto::ReceivedReply reply = raw.greet();
    EXPECT_THAT(reply.as<proto::Failure>().message,
                testing::AllOf(HasSubstr("uid 0"), HasSubstr("uid 65534")));
    EXPECT_FALSE(reply.has_fd());
    EXPECT_FALSE(raw.receive());
  });
}

}  // namespace
}  // namespace cuev::test
