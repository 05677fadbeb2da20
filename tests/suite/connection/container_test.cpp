// Processes in namespaces of their own, as in containers.
#include <sched.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <fstream>

#include "support/format.hpp"
#include "support/system_error.hpp"
#include "tests/harness/detached.hpp"
#include "tests/harness/fixtures.hpp"

namespace cuev::test {
namespace {

// Only for a child. Without privilege it takes a user namespace too, in which it keeps its uid.
void unshare_mounts(int more_flags = 0) {
  const std::string user = support::format("{} {} 1", ::geteuid(), ::geteuid());
  const std::string group = support::format("{} {} 1", ::getegid(), ::getegid());
  if (::unshare(CLONE_NEWNS | more_flags) != 0) {
    if (::unshare(CLONE_NEWUSER | CLONE_NEWNS | more_flags) != 0) support::throw_errno("unshare");
    std::ofstream("/proc/self/setgroups") << "deny";
    std::ofstream("/proc/self/uid_map") << user;
    std::ofstream("/proc/self/gid_map") << group;
  }
  if (::mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) != 0)
    support::throw_errno("keep mounts private");
}

void mount_private_shm(const char* options) {
  unshare_mounts();
  if (::mount("none", "/dev/shm", "tmpfs", 0, options) != 0) support::throw_errno("mount /dev/shm");
}

// Runs `body` as the first process of a new PID namespace, which ends with the child.
Child fork_in_pid_namespace(const std::function<void()>& body) {
  return fork_process([&] {
    unshare_mounts(CLONE_NEWPID);
    if (const pid_t first = ::fork(); first != 0) {
      int status = 1;
      ::waitpid(first, &status, 0);
      ::_exit(status == 0 ? 0 : 1);
    }
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (::mount("proc", "/proc", "proc", 0, nullptr) != 0) support::throw_errno("mount /proc");
    body();
  });
}

bool has_namespaces() {
  return fork_in_pid_namespace([] { mount_private_shm(""); }).wait(support::Deadline(kLongTimeout)) == 0;
}

class ContainerTest : public ModeTest {
 protected:
  void SetUp() override {
    ModeTest::SetUp();
    if (!has_namespaces()) GTEST_SKIP() << "this machine allows no namespaces";
  }
};
CUEV_IN_EVERY_MODE(ContainerTest);

TEST_P(ContainerTest, ARecorderInAnotherPidNamespaceWorksAndIsMissed) {
  const auto event = create("event");
  const auto memory = create_memory();
  auto recorder = fork_in_pid_namespace([&] {
    auto stream = make_stream();
    stream.store(memory.data(), 42);
    stream.record(event);
    wait_to_be_killed();
  });
  in_process([&] {
    auto stream = make_stream();
    stream.block(event, Ticket{1});
    const std::uint64_t& value = stream.load(memory.data());
    stream.finish();
    EXPECT_EQ(value, 42);
  });
  recorder.kill();
  EXPECT_THROW(event.synchronize(Ticket{2}, kLongTimeout), PeerLost);
  wait_until("the namespace to end", [] { return ::waitpid(-1, nullptr, WNOHANG) > 0; });
}

TEST_P(ContainerTest, ADaemonThatCannotSeeItsClientsPidsStillNoticesDeaths) {
  const Shared<std::array<char, 108>> socket;
  const Signal listening;
  const Signal over;
  auto container = fork_in_pid_namespace([&] {
    const Daemon inside;
    inside.socket().copy(socket->data(), socket->size() - 1);
    listening.raise();
    over.await();
  });
  listening.await();
  client = Client::connect({.socket = socket->data(), .timeout = kLongTimeout});
  const auto event = create("event");
  auto recorder = fork_process([&] {
    const auto stream = make_stream();
    stream.record(event);
    wait_to_be_killed();
  });
  event.synchronize(Ticket{1}, kLongTimeout);
  recorder.kill();
  EXPECT_THAT([&] { event.synchronize(Ticket{2}, kLongTimeout); },
              fails_with<PeerLost>("another PID namespace", "cuev-tests"));
  over.raise();
  container.expect_success();
}

TEST_P(ContainerTest, WithAPrivateDevShmCountersWorkAndIpcSaysWhatToShare) {
  const auto event = create("event");
  in_process([&] {
    mount_private_shm("");
    const auto stream = make_stream();
    if (GetParam() != Mode::Ipc) return event.synchronize(stream.record(event), kLongTimeout);
    EXPECT_THAT([&] { stream.record(event); }, fails_with<CudaError>("/dev/shm", "--ipc=host", "counter"));
  });
  EXPECT_EQ(event.completed().value(), GetParam() == Mode::Ipc ? 0 : 1);
}

TEST_P(ContainerTest, AFullDevShmStopsOnlyIpcEventsAndOnlyWhileItIsFull) {
  in_process([&] {
    mount_private_shm("size=1m");
    std::ofstream("/dev/shm/filler") << std::string(std::size_t{2} << 20, 'x');
    const Daemon inside;
    client = inside.connect();
    const auto memory = create_memory(std::size_t{8} << 20);
    if (GetParam() == Mode::Ipc) {
      EXPECT_THAT([&] { return create({}); }, fails_with<LimitExceeded>("/dev/shm is full", "--shm-size"));
      std::filesystem::remove("/dev/shm/filler");
    }
    const auto event = create({});
    std::ofstream("/dev/shm/filler") << std::string(std::size_t{2} << 20, 'x');
    in_process([&] {
      auto stream = make_stream();
      stream.store(memory.data(), 42);
      event.synchronize(stream.record(event), kLongTimeout);
    });
  });
}

using ContainerEndTest = DetachedTest;

TEST_F(ContainerEndTest, NamesOutliveTheContainerThatStartedTheDaemon) {
  if (!has_namespaces()) GTEST_SKIP() << "this machine allows no namespaces";
  const Signal started;
  const Signal over;
  auto container = fork_in_pid_namespace([&] {
    connect().create_counter("inside", {.keep = true}).record(host);
    started.raise();
    over.await();
  });
  started.await();
  const pid_t first = daemon_pid();
  in_process([&] { connect().create_counter("outside", {.keep = true}).record(host); });
  over.raise();
  container.expect_success();
  for (const char* name : {"inside", "outside"})
    EXPECT_EQ(look_in().open_event(name, 0s).completed(), Ticket{1});
  EXPECT_NE(daemon_pid(), first);
}

}  // namespace
}  // namespace cuev::test
