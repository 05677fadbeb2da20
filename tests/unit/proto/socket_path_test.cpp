#include "proto/socket_path.hpp"

#include "support/text.hpp"
#include "tests/harness/daemon.hpp"

namespace cuev::test {
namespace {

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

}  // namespace
}  // namespace cuev::test
