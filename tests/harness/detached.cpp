#include "tests/harness/detached.hpp"

#include <fcntl.h>
#include <sys/wait.h>

#include <fstream>
#include <iterator>
#include <sstream>

#include "daemon/socket/driver_files.hpp"
#include "daemon/standby/job_folders.hpp"
#include "support/format.hpp"
#include "support/text.hpp"
#include "tests/harness/daemon.hpp"

namespace cuev::test {
namespace {

namespace fs = std::filesystem;

bool has_entry(pid_t pid, const char* file, const std::string& entry) {
  return ('\0' + read_file(support::format("/proc/{}/{}", pid, file))).find('\0' + entry + '\0') !=
         std::string::npos;
}

}  // namespace

// Daemons that lost a race end by themselves, and are ours to reap.
void DetachedTest::TearDown() {
  wait_until("every daemon to end", [&] {
    for (const pid_t pid : detached()) ::kill(pid, SIGTERM);
    return ::waitpid(-1, nullptr, WNOHANG) < 0;
  });
  std::error_code no_folder;
  for (const auto& entry : fs::directory_iterator(fs::path(socket).parent_path(), no_folder)) {
    const support::UniqueFd list(::open(entry.path().c_str(), O_RDONLY | O_CLOEXEC));
    daemon::DriverFiles::remove_listed_in(list.get());
  }
  for (const auto& left : stored_folders()) daemon::remove_job_folder(left);
}

std::vector<fs::path> DetachedTest::stored_folders(const Environment& environment) const {
  const std::string list = folder / "stored";
  in_process([&] {
    test::apply({{"SLURM_JOB_ID", job}});
    test::apply(environment);
    std::ofstream file(list);
    for (const auto& each : daemon::job_folders_of(socket)) file << each << '\n';
  });
  std::ifstream file(list);
  return {std::istream_iterator<fs::path>(file), {}};
}

Client DetachedTest::connect(const Environment& environment) {
  test::apply({{"CUEV_AUTOSTART", {}}, {"CUEV_SOCKET", socket}});
  test::apply(environment);
  return Client::connect({.timeout = kLongTimeout});
}

Client DetachedTest::connect_in_step(int step, const Environment& environment) {
  test::apply({{"SLURM_JOB_ID", job}, {"SLURM_STEP_ID", std::to_string(step)}});
  return connect(environment);
}

pid_t DetachedTest::daemon_pid() const {
  const support::UniqueFd file(::open((socket + ".lock").c_str(), O_RDWR | O_CLOEXEC));
  struct flock range {};
  range.l_type = F_WRLCK;
  if (::fcntl(file.get(), F_GETLK, &range) != 0 || range.l_type == F_UNLCK || range.l_pid <= 0)
    throw std::runtime_error("no daemon has " + socket);
  return range.l_pid;
}

std::vector<pid_t> DetachedTest::detached(const std::string& flag) {
  std::vector<pid_t> found;
  for (const auto& entry : fs::directory_iterator("/proc")) {
    pid_t pid = 0;
    std::istringstream(entry.path().filename()) >> pid;
    const bool is_child =
        pid != 0 && read_file(entry.path() / "status").find(support::format("PPid:\t{}\n", ::getpid())) !=
                        std::string::npos;
    if (is_child && has_entry(pid, "cmdline", flag)) found.push_back(pid);
  }
  return found;
}

void DetachedTest::end_step(int step, int signal) {
  auto members = detached();
  std::erase_if(members, [&](pid_t pid) {
    return !has_entry(pid, "environ", support::format("SLURM_STEP_ID={}", step));
  });
  EXPECT_THAT(members, testing::Not(testing::IsEmpty()));
  for (const pid_t pid : members) ::kill(pid, signal);
  for (const pid_t pid : members) end_adopted(pid, 0);
}

}  // namespace cuev::test
