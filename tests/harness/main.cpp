#include <sys/prctl.h>
#include <unistd.h>

#include "tests/harness/processes.hpp"

namespace {

// SIGALRM ends a test that hangs, and its children die with it.
class Watchdog : public testing::EmptyTestEventListener {
  void OnTestStart(const testing::TestInfo& /*test*/) override { ::alarm(180); }
};

}  // namespace

int main(int argc, char** argv) {
  testing::InitGoogleMock(&argc, argv);
  testing::UnitTest::GetInstance()->listeners().Append(new Watchdog);
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);  // so that a test can wait for a daemon that detached
  // No test may reach the user's own daemon by mistake.
  cuev::test::apply({{"CUEV_SOCKET", "/dev/null/no-socket"}, {"CUEV_AUTOSTART", "0"}, {"SLURM_JOB_ID", {}}});
  return RUN_ALL_TESTS();
}
