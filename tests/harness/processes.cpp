#include "tests/harness/processes.hpp"

#include <fcntl.h>

#include <fstream>
#include <sstream>
#include <thread>

#include "driver/files.hpp"

namespace cuev::test {
namespace {

void redirect(int fd, const std::string& path) {
  const support::UniqueFd file(::open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600));
  ::dup2(file.get(), fd);
}

}  // namespace

void wait_until(const std::string& what, const std::function<bool()>& condition) {
  for (const support::Deadline deadline(kLongTimeout); !condition(); std::this_thread::sleep_for(500us)) {
    if (deadline.passed()) throw std::runtime_error("gave up waiting for " + what);
  }
}

Child::Child(const std::function<void()>& body)
    : ChildProcess([&] {
        body();
        return testing::Test::HasFailure() ? 1 : 0;
      }) {}

void Child::expect_success() {
  const auto result = wait(support::Deadline(2 * kLongTimeout));
  EXPECT_EQ(result, 0) << "in process " << pid();
  if (result) driver::remove_files_of(pid());  // left by a child that exported events
}

void exit_now() { std::exit(testing::Test::HasFailure() ? 1 : 0); }

void wait_to_be_killed() {
  for (;;) ::pause();
}

std::string read_file(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

void await_stopped(pid_t pid) {
  const std::string status = "/proc/" + std::to_string(pid) + "/status";
  wait_until("a process to stop", [&] { return read_file(status).find("(stopped)") != std::string::npos; });
}

std::size_t descriptors_of(pid_t pid) {
  const std::filesystem::directory_iterator entries("/proc/" + std::to_string(pid) + "/fd");
  return static_cast<std::size_t>(std::distance(entries, {}));
}

std::chrono::nanoseconds cpu_time_of(pid_t pid) {
  clockid_t clock{};
  timespec time{};
  if (::clock_getcpuclockid(pid, &clock) != 0 || ::clock_gettime(clock, &time) != 0)
    throw std::runtime_error("no CPU clock");
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

void apply(const Environment& environment) {
  for (const auto& [name, value] : environment) {
    if (value) {
      ::setenv(name.c_str(), value->c_str(), 1);
    } else {
      ::unsetenv(name.c_str());
    }
  }
}

Program::Program(std::vector<std::string> command, const Environment& environment,
                 const std::function<void()>& prepare)
    : process_([&]() -> int {
        test::apply(environment);
        redirect(STDOUT_FILENO, folder_ / "out");
        redirect(STDERR_FILENO, folder_ / "err");
        if (prepare) prepare();
        support::exec(command);
      }) {}

}  // namespace cuev::test
