
#include <csignal>
#include <cuev/timeout.hpp>
#include <limits>

#include "proto/liveness.hpp"
#include "proto/socket_path.hpp"
#include "support/text.hpp"
#include "tests/harness/daemon.hpp"

namespace cuev::test {
namespace {

// Released clients send and read these very bytes, but for the version, which no released daemon looks at.
TEST(MessagesTest, WireFormatIsFixed) {
  EXPECT_EQ(
      proto::encode(proto::Request{2, proto::Create{.name = "a", .kind = proto::Kind::ipc, .keep = true}}),
      R"({"id":2,"keep":true,"kind":"ipc","name":"a","op":"create","v":2})"
      "\n");
  const proto::ReceivedReply reply(R"({"v":9,"id":2,"slot":5,"base":18446744073709551615,"new":{}})");
  const auto event = std::get<proto::EventDetails>(reply.as<proto::Opened>().details);
  EXPECT_EQ(event.slot, 5);
  EXPECT_EQ(event.base, UINT64_MAX);
}

TEST(MessagesTest, MalformedMessagesAreRefused) {
  for (const char* line : {"", "[]", "{}", R"({"v":1,"id":-1})", R"({"v":1,"id":1.5})", R"({"v":1,"name":3})",
                           R"({"v":1,"keep":"yes"})"}) {
    EXPECT_THROW(proto::decode_request(line), InvalidArgument) << line;
  }
}

TEST(LayoutTest, RegionsAreWhereReleasedClientsLook) {
  const proto::Layout layout{65536, 262144, 16384};
  EXPECT_EQ(layout.completed_offset(), 0x10000);
  EXPECT_EQ(layout.status_offset(), 0x410000);
  EXPECT_EQ(layout.issue_offset(), 0x810000);
  EXPECT_EQ(layout.handle_offset(), 0xc10000);
  EXPECT_EQ(layout.holder_offset(), 0x1010000);
  EXPECT_EQ(layout.client_offset(), 0x2010000);
  EXPECT_EQ(layout.bytes(), 0x2110000);
}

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

TEST(SocketPathTest, SocketComesFromTheCallerThenTheEnvironmentThenTheUserAndJob) {
  in_process([] {
    const std::string folder = "/tmp/cuev-" + std::to_string(::geteuid());
    apply({{"CUEV_SOCKET", "/from/environment"}});
    EXPECT_EQ(proto::socket_path("/given"), "/given");
    EXPECT_EQ(proto::socket_path(""), "/from/environment");
    apply({{"CUEV_SOCKET", {}}});
    EXPECT_EQ(proto::socket_path(""), folder + "/cuevd.sock");
    apply({{"JOB_ID", "5"}, {"SGE_TASK_ID", {}}});
    EXPECT_EQ(proto::socket_path(""), folder + "/cuevd.sock");
    apply({{"SGE_TASK_ID", "2"}});
    EXPECT_EQ(proto::socket_path(""), folder + "/cuevd-sge5.2.sock");
    apply({{"LSB_JOBID", "6"}, {"LSB_JOBINDEX", "3"}});
    EXPECT_EQ(proto::socket_path(""), folder + "/cuevd-lsf6.3.sock");
    apply({{"PBS_JOBID", "7[4].head/a"}});
    EXPECT_EQ(proto::socket_path(""), folder + "/cuevd-pbs7[4].head_a.sock");
    apply({{"PBS_JOBID", "8." + std::string(200, 'x')}});
    EXPECT_NO_THROW(proto::socket_address(proto::socket_path("")));
    apply({{"SLURM_JOB_ID", "77"}});
    EXPECT_EQ(proto::socket_path(""), folder + "/cuevd-77.sock");
  });
}

// A changed root gives the test a /tmp of its own.
TEST(SocketPathTest, DefaultFolderMustBeTheUsersAlone) {
  if (::geteuid() != 0) GTEST_SKIP() << "only root can change its root folder";
  namespace fs = std::filesystem;
  const TempFolder root;
  in_process([&] {
    ASSERT_TRUE(::chroot(root.path().c_str()) == 0 && ::chdir("/") == 0);
    const auto check = [] { proto::check_default_folder("/tmp/cuev-0/cuevd.sock"); };
    fs::create_directories("/tmp/cuev-0");
    fs::permissions("/tmp/cuev-0", fs::perms::all);
    EXPECT_THAT(check, fails_with<InvalidArgument>("0700", "0777"));
    fs::permissions("/tmp/cuev-0", fs::perms::owner_all);
    EXPECT_NO_THROW(check());
    ASSERT_EQ(::chown("/tmp/cuev-0", 65534, 65534), 0);
    EXPECT_THAT(check, fails_with<InvalidArgument>("uid 65534"));
  });
}

TEST(TimeoutTest, SaturatesAtBothEnds) {
  using Seconds = std::chrono::duration<double>;
  constexpr auto for_ever = std::chrono::nanoseconds::max();
  EXPECT_EQ(Timeout(1500us).duration(), 1500us);
  EXPECT_EQ(Timeout(-1s).duration(), 0s);
  EXPECT_EQ(Timeout(std::chrono::years::max()).duration(), for_ever);
  EXPECT_EQ(Timeout(Seconds(std::numeric_limits<double>::infinity())).duration(), for_ever);
  EXPECT_THROW(Timeout(Seconds(std::numeric_limits<double>::quiet_NaN())), InvalidArgument);
  EXPECT_FALSE(support::Deadline(for_ever).passed());
}

TEST(TextTest, PrintableEscapesOnlyWhatATerminalWouldActOn) {
  EXPECT_EQ(support::printable("é \"x\" 事"), "é \"x\" 事");
  EXPECT_EQ(support::printable("\x1b[0m\n\\\xc3"), R"(\x1b[0m\n\\\xc3)");
}

}  // namespace
}  // namespace cuev::test
