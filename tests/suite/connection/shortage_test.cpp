// Limits, and running out of descriptors.
#include <fcntl.h>
#include <linux/capability.h>
#include <sys/file.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <list>
#include <thread>

#include "proto/wire.hpp"
#include "tests/harness/fixtures.hpp"

namespace cuev::test {
namespace {

void limit_descriptors(pid_t pid, rlim_t soft, rlim_t hard) {
  const rlimit limit{soft, hard};
  ASSERT_EQ(::prlimit(pid, RLIMIT_NOFILE, &limit, nullptr), 0);
}

// That a process stays idle is no state to wait for, so this goes by time.
void expect_no_busy_loop(pid_t pid) {
  const auto before = cpu_time_of(pid);
  std::this_thread::sleep_for(500ms);
  EXPECT_LT(cpu_time_of(pid) - before, 100ms);
}

// Its 128 descriptors allow 48 clients and 48 buffers.
class ShortageTest : public testing::Test {
 protected:
  Daemon daemon{{}, {}, [] { limit_descriptors(0, 64, 128); }};
  Client client = daemon.connect();
};

TEST_F(ShortageTest, TooManyBuffersKeepNoClientOut) {
  std::vector<SharedBuffer> buffers;
  while (buffers.size() < 48) buffers.push_back(client.create_buffer({}, 8, host));
  const auto at_the_limit = fails_with<LimitExceeded>("48 buffers", "ulimit");
  EXPECT_THAT([&] { return client.create_buffer({}, 8, host); }, at_the_limit);
  EXPECT_THAT([&] { return client.create_channel({}, 8, host); }, at_the_limit);
  in_process([&] { EXPECT_NE(buffers[0].data(), nullptr); });
  buffers.pop_back();
  EXPECT_NE(client.create_buffer({}, 8, host).data(), nullptr);
}

TEST_F(ShortageTest, OneClientTooManyIsTurnedAwayAndHarmsNobody) {
  const Signal full;
  auto crowd = fork_process([&] {
    std::list<RawClient> clients;
    while (clients.size() < 47) clients.emplace_back(daemon.socket());
    EXPECT_TRUE(clients.back().greet().has_fd());
    full.raise();
    wait_to_be_killed();
  });
  full.await();
  in_process([&] {
    EXPECT_THAT([&] { return daemon.connect(); }, fails_with<LimitExceeded>("48 clients", "ulimit"));
  });
  EXPECT_NE(client.create_buffer({}, 8, host).data(), nullptr);
  crowd.kill();
  wait_until("room", [&] { return !RawClient(daemon.socket()).greet().failed(); });
}

TEST_F(ShortageTest, ADaemonOutOfDescriptorsSaysSoRestsAndRecovers) {
  const auto event = client.create_counter("event");
  const auto out_of_descriptors = fails_with<LimitExceeded>("ulimit");
  // Only the limit on a descriptor's number counts, so this fills the gaps too.
  limit_descriptors(daemon.pid(), descriptors_of(daemon.pid()) + 2, 128);
  std::vector<SharedBuffer> buffers;
  const auto create_many = [&] {
    while (buffers.size() < 40) buffers.push_back(client.create_buffer({}, 8, host));
  };
  EXPECT_THAT(create_many, out_of_descriptors);
  in_process([&] { EXPECT_THAT([&] { return daemon.connect(); }, out_of_descriptors); });
  EXPECT_FALSE(client.open_event("event").query());

  limit_descriptors(daemon.pid(), 0, 128);  // now it cannot even say so
  RawClient waiting(daemon.socket());
  expect_no_busy_loop(daemon.pid());
  limit_descriptors(daemon.pid(), 128, 128);
  EXPECT_TRUE(waiting.greet().has_fd());
}

TEST_F(ShortageTest, AClientThatRunsOutAtAnyStepOfConnectingIsToldAndRecovers) {
  in_process([&] {
    limit_descriptors(0, 64, 64);
    std::vector<support::UniqueFd> hoard;
    while (hoard.emplace_back(::open("/", O_PATH))) {
    }
    hoard.pop_back();
    int failures = 0;
    for (bool worked = false; !worked; hoard.pop_back()) {
      try {
        worked = daemon.connect().create_channel({}, 8, host).slots() > 0;
      } catch (const LimitExceeded& error) {
        EXPECT_THAT(error.what(), testing::HasSubstr("ulimit -n"));
        ++failures;
      }
    }
    EXPECT_GE(failures, 3);
    expect_no_busy_loop(::getpid());
  });
  wait_until("the openings to go", [&] { return daemon.openings() == 0; });
}

// The kernel counts a user's unread descriptors against the sender's limit, unless that is privileged.
TEST(UnreadDescriptorsTest, FailOnlyTheRequestThatMeetsThem) {
  // Another build's copy of this test would add to the count. Both can lock this file, and it is no litter.
  const support::UniqueFd file(::open("/dev/null", O_RDONLY | O_CLOEXEC));
  ASSERT_EQ(::flock(file.get(), LOCK_EX), 0);
  const Daemon daemon({}, {}, [] {
    limit_descriptors(0, 64, 64);
    for (const int capability : {CAP_SYS_RESOURCE, CAP_SYS_ADMIN}) ::prctl(PR_CAPBSET_DROP, capability);
  });
  const auto client = daemon.connect();
  const auto buffer = client.create_buffer("buffer", 8, host);
  const std::array tokens{client.create_buffer({}, 8, host).share(),
                          client.create_buffer({}, 8, host).share()};
  auto hoarder = fork_process([&] {
    RawClient raw(daemon.socket());
    raw.greet();
    // These alone exceed the limit. Otherwise the count could fall below it when another test reads its own.
    std::array<int, 2> unread{};
    ASSERT_EQ(::socketpair(AF_UNIX, SOCK_STREAM, 0, unread.data()), 0);
    for (int count = 0; count <= 64; ++count) ASSERT_TRUE(proto::send_some(unread[0], "x", file.get()));
    for (std::uint64_t id = 2; id < 100; ++id) {
      raw.send(proto::encode(
          proto::Request{id, proto::OpenByName{.name = "buffer", .kind = proto::Kind::buffer}}));
    }
    raw.send(proto::encode(proto::Request{100, proto::Create{.name = "last", .kind = proto::Kind::counter}}));
    wait_to_be_killed();
  });
  const auto last = client.open_event("last");
  EXPECT_THAT([&] { return client.create_buffer("new", 8, host); }, fails_with<LimitExceeded>("unread"));
  for (const Token& token : tokens) EXPECT_THROW(static_cast<void>(client.open_buffer(token)), LimitExceeded);
  hoarder.kill();
  for (const Token& token : tokens) EXPECT_EQ(client.open_buffer(token).size(), 8);
  EXPECT_NE(client.create_buffer("new", 8, host).data(), nullptr);
  EXPECT_NO_THROW(static_cast<void>(buffer.share()));  // the session is the same
}

}  // namespace
}  // namespace cuev::test
