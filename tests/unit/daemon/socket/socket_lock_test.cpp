#include "daemon/socket/socket_lock.hpp"

#include <fstream>

#include "daemon/socket/stale_files.hpp"
#include "tests/harness/processes.hpp"

namespace cuev::daemon {
namespace {

TEST(SocketLockTest, KeepsOtherProcessesOutUntilItGoesWithItsFile) {
  const test::TempFolder folder;
  std::optional<SocketLock> lock(std::in_place, folder / "socket");
  test::in_process([&] { EXPECT_THROW(SocketLock(folder / "socket").keep_file(), AlreadyRunning); });
  lock.reset();
  EXPECT_TRUE(std::filesystem::is_empty(folder.path()));
}

TEST(SocketLockTest, IsTakenAgainOnlyIfItsFileWasDeleted) {
  const test::TempFolder folder;
  SocketLock lock(folder / "socket");
  EXPECT_FALSE(lock.renew());
  std::filesystem::remove(lock.path());
  EXPECT_TRUE(lock.renew());
  EXPECT_TRUE(std::filesystem::exists(lock.path()));
}

TEST(StaleFilesTest, OnlyADeadDaemonsLockFileIsRemoved) {
  const test::TempFolder folder;
  std::ofstream(folder / "dead.lock") << "cuevd boot 1\n";
  std::ofstream(folder / "other.lock") << "another program's\n";
  const SocketLock own(folder / "socket");
  remove_stale_files_beside(own);
  EXPECT_FALSE(std::filesystem::exists(folder / "dead.lock"));
  EXPECT_TRUE(std::filesystem::exists(folder / "other.lock"));
  EXPECT_TRUE(std::filesystem::exists(own.path()));
}

}  // namespace
}  // namespace cuev::daemon
