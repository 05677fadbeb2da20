// A Slurm job's steps run one after another, and every process of one is killed before the next begins.
#include <sched.h>
#include <sys/mount.h>
#include <sys/wait.h>

#include <fstream>

#include "daemon/standby/job_folders.hpp"
#include "support/format.hpp"
#include "support/text.hpp"
#include "tests/harness/detached.hpp"
#include "tests/harness/fixtures.hpp"
#include "tests/suite/queue/queue_test.hpp"

namespace cuev::test {
namespace {

namespace fs = std::filesystem;
using testing::IsEmpty;
using testing::SizeIs;

std::uint64_t& first_word(void* memory) { return *static_cast<std::uint64_t*>(memory); }

bool mount_own_dev_shm(const char* options) {
  return ::unshare(CLONE_NEWNS) == 0 && ::mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0 &&
         ::mount("tmpfs", "/dev/shm", "tmpfs", 0, options) == 0;
}

class JobStoreTest : public DetachedTest {
 protected:
  // Each test is a job of its own, since all share /dev/shm.
  void SetUp() override { job = std::to_string(::getpid()); }

  static void end_every_daemon(int signal = SIGKILL) {
    wait_until("every daemon to end", [&] {
      for (const pid_t pid : detached()) ::kill(pid, signal);
      return ::waitpid(-1, nullptr, WNOHANG) < 0;
    });
  }

  void run_step(const std::function<void(const Client&)>& task, const Environment& environment = {}) {
    ++step;
    in_process([&] { task(connect_in_step(step, environment)); });
    end_every_daemon();
  }

  void keep_a_counter() {
    run_step([](const Client& client) { client.create_counter("kept", {.keep = true}).record(host); });
  }

  static void expect_no_counter(const Client& client) {
    EXPECT_THROW(static_cast<void>(client.open_event("kept", 0s)), NotFound);
  }

  int step = 0;
};

TEST_F(JobStoreTest, KeptEventsAndHostBuffersPassFromStepToStep) {
  run_step([](const Client& client) {
    client.create_counter("kept", {.keep = true, .timing = true}).record(host);
    first_word(client.create_buffer("memory", 1 << 20, host, {.keep = true}).data()) = 41;
    const auto plain = client.create_counter("plain");
    const auto plain_memory = client.create_buffer("plain memory", 8, host);
    exit_now();
  });
  for (const std::uint64_t number : {2U, 3U}) {
    run_step([&](const Client& client) {
      const auto event = client.open_event("kept", 0s);
      EXPECT_TRUE(event.query(Ticket{number - 1}));
      EXPECT_TRUE(event.timing());
      EXPECT_EQ(event.record(host), Ticket{number});
      EXPECT_EQ(++first_word(client.open_buffer("memory", 0s).data()), 40 + number);
      EXPECT_THROW(static_cast<void>(client.open_event("plain", 0s)), NotFound);
      EXPECT_THAT([&] { return client.open_buffer("plain memory", 0s); },
                  testing::ThrowsMessage<NotFound>(testing::Not(testing::HasSubstr("lost"))));
    });
  }
  EXPECT_THAT(stored_folders(), SizeIs(1));
}

TEST_F(JobStoreTest, AKeptChannelAndANamedQueueHoldTheirMessages) {
  run_step([](const Client& client) {
    const auto producer = client.create_channel("results", 8, host, {.keep = true}).producer();
    auto slot = producer.acquire(host, kLongTimeout);
    first_word(slot.data()) = 42;
    slot.publish(host, 8);
    for (const std::uint64_t number : {1U, 2U}) put_number(client.create_queue("jobs"), number, 4096);
  });
  run_step([](const Client& client) {
    const auto consumer = client.open_channel("results", 0s).consumer();
    EXPECT_EQ(*static_cast<const std::uint64_t*>(consumer.receive(host, kLongTimeout).data()), 42);
    const auto queue = client.create_queue("jobs");
    EXPECT_EQ(get_number(queue), 1);
    put_number(queue, 3);
  });
  run_step([](const Client& client) {
    const auto queue = client.open_queue("jobs", 0s);
    EXPECT_THAT((std::array{get_number(queue), get_number(queue)}), testing::UnorderedElementsAre(2, 3));
  });
}

TEST_F(JobStoreTest, ARecorderThatWasKilledWithItsStepCountsAsDead) {
  const Signal recorded;
  auto recorder = fork_process([&] {
    const auto event = connect_in_step(0).create_counter("kept", {.keep = true});
    event.record(host);
    recorded.raise();
    wait_to_be_killed();
  });
  recorded.await();
  end_step(0);
  recorder.kill();
  run_step([](const Client& client) {
    const auto event = client.open_event("kept", 0s);
    event.synchronize(Ticket{1}, kLongTimeout);
    EXPECT_THROW(event.synchronize(Ticket{2}, kLongTimeout), PeerLost);
    EXPECT_EQ(event.record(host), Ticket{2});
  });
}

TEST_F(JobStoreTest, ACancelledStepKeepsThemToo) {
  in_process([&] { connect_in_step(0).create_counter("kept", {.keep = true}).record(host); });
  end_every_daemon(SIGTERM);
  EXPECT_FALSE(fs::exists(socket));
  run_step([](const Client& client) { EXPECT_EQ(client.open_event("kept", 0s).issued(), Ticket{1}); });
}

// Slurm lets a cancelled step's tasks run on for a while.
TEST_F(JobStoreTest, AnEventThatWasGivenUpWithItsDaemonCanBeWaitedForAgain) {
  const Signal is_waiting;
  auto waiter = fork_process([&] {
    const auto event = connect_in_step(0).create_counter("kept", {.keep = true});
    is_waiting.raise();
    EXPECT_THROW(event.synchronize(Ticket{1}, kLongTimeout), DaemonLost);
  });
  is_waiting.await();
  end_step(0, SIGTERM);
  waiter.expect_success();
  run_step([](const Client& client) {
    EXPECT_THROW(client.open_event("kept", 0s).synchronize(Ticket{1}, 100ms), TimeoutError);
  });
}

TEST_F(JobStoreTest, TasksThatStartTogetherAllFindThem) {
  keep_a_counter();
  const Signal start;
  std::vector<Child> tasks;
  while (tasks.size() < 6) {
    tasks.push_back(fork_process([&] {
      start.await();
      connect_in_step(2).open_event("kept", 0s).record(host);
    }));
  }
  start.raise();
  for (Child& task : tasks) task.expect_success();
  in_process([&] { EXPECT_EQ(look_in().open_event("kept", 0s).issued(), Ticket{7}); });
}

TEST_F(JobStoreTest, AStandbyThatHasTakenOverStoresThemInItsTurn) {
  in_process(
      [&] { first_word(connect_in_step(7).create_buffer("early", 8, host, {.keep = true}).data()) = 1; });
  in_process([&] { connect_in_step(8); });
  end_step(7);
  in_process([&] { first_word(look_in().create_buffer("late", 8, host, {.keep = true}).data()) = 2; });
  end_step(8);
  run_step([](const Client& client) {
    EXPECT_EQ(first_word(client.open_buffer("early", 0s).data()), 1);
    EXPECT_EQ(first_word(client.open_buffer("late", 0s).data()), 2);
  });
}

TEST_F(JobStoreTest, AStandbyTakesOverFromAStepThatWasKilledWithItsClients) {
  const Signal has_recorded;
  auto task = fork_process([&] {
    const auto event = connect_in_step(7).create_counter("kept", {.keep = true});
    event.record(host);
    has_recorded.raise();
    wait_to_be_killed();
  });
  has_recorded.await();
  in_process([&] { connect_in_step(8); });
  const auto client = look_in();
  const auto plain = client.create_counter("plain");
  const pid_t daemon = daemon_pid();
  ::kill(daemon, SIGSTOP);
  await_stopped(daemon);
  task.kill();
  end_step(7);
  EXPECT_EQ(client.open_event("plain", 0s).record(host), Ticket{1});
  EXPECT_EQ(client.open_event("kept", 0s).issued(), Ticket{1});
}

TEST_F(JobStoreTest, RanksThatAllCreateABufferShareOneAllocation) {
  const std::size_t bytes = 64 << 20;
  in_process([&] { connect_in_step(0).create_counter("kept", {.keep = true}).record(host); });
  RawClient rank(socket);
  rank.greet();
  const proto::Create create{
      .name = "weights", .kind = proto::Kind::buffer, .bytes = bytes, .keep = true, .exist_ok = true};
  std::string requests;
  for (std::uint64_t id = 10; id < 18; ++id) requests += proto::encode(proto::Request{id, create});
  const fs::path descriptors = support::format("/proc/{}/fd", daemon_pid());
  rank.send(requests);
  for (int reply = 0; reply < 8; ++reply) {
    EXPECT_EQ(rank.receive_as<proto::Opened>().object.name, "weights");
    EXPECT_EQ(std::ranges::count_if(fs::directory_iterator(descriptors),
                                    [&](const auto& file) {
                                      std::error_code no_file;
                                      return fs::file_size(file, no_file) == bytes;
                                    }),
              1);
  }
}

TEST_F(JobStoreTest, ADaemonStartedByHandInAStepPassesThemOn) {
  keep_a_counter();
  Program by_hand({built("cuevd"), "--socket", socket}, {{"SLURM_JOB_ID", job}, {"SLURM_STEP_ID", "2"}});
  in_process([&] { EXPECT_EQ(look_in().open_event("kept", 0s).record(host), Ticket{2}); });
  by_hand.process().kill();
  run_step([](const Client& client) { EXPECT_EQ(client.open_event("kept", 0s).issued(), Ticket{2}); });
}

TEST_F(JobStoreTest, AQueueDoesNotWaitForWhoeverAnEarlierStepGaveAToken) {
  run_step([](const Client& client) {
    const auto queue = client.create_queue("jobs");
    put_number(queue, 1);
    const Token unopened = queue.share();
  });
  run_step([](const Client& client) {
    const auto queue = client.open_queue("jobs", 0s);
    EXPECT_EQ(get_number(queue), 1);
    EXPECT_FALSE(queue.next(kLongTimeout));
  });
}

TEST_F(JobStoreTest, ADaemonOfTheBatchScriptTakesThemAndLeavesNoFiles) {
  keep_a_counter();
  in_process([&] { EXPECT_EQ(connect({{"SLURM_JOB_ID", job}}).open_event("kept", 0s).issued(), Ticket{1}); });
  EXPECT_THAT(stored_folders(), IsEmpty());
}

TEST_F(JobStoreTest, NothingIsStoredUnlessSomethingIsKept) {
  run_step([](const Client& client) {
    put_number(client.create_queue(), 1);
    const Token token = client.create_buffer("memory", 8, host).share();
  });
  EXPECT_THAT(stored_folders(), IsEmpty());
}

TEST_F(JobStoreTest, TheFilesGoWithTheirObjects) {
  run_step([](const Client& client) {
    first_word(client.create_buffer("memory", 8, host, {.keep = true}).data()) = 1;
    put_number(client.create_queue("jobs"), 1);
  });
  const fs::path objects = stored_folders().at(0) / "objects";
  const auto count = [&] { return std::distance(fs::directory_iterator(objects), {}); };
  const auto before = count();
  in_process([&] {
    const auto client = connect_in_step(2);
    client.remove("memory");
    wait_until("the buffer's file to go", [&] { return count() == before - 1; });
    EXPECT_EQ(get_number(client.open_queue("jobs", 0s)), 1);
  });
  wait_until("the daemon to end", [] { return ::waitpid(-1, nullptr, WNOHANG) < 0; });
  EXPECT_THAT(stored_folders(), IsEmpty());
}

TEST_F(JobStoreTest, AnotherSocketOrARequeuedJobStartsAfresh) {
  keep_a_counter();
  run_step(expect_no_counter, {{"CUEV_SOCKET", socket + "2"}});
  run_step([](const Client& client) { EXPECT_EQ(client.open_event("kept", 0s).issued(), Ticket{1}); });
  in_process([&] { expect_no_counter(connect_in_step(0, {{"SLURM_RESTART_COUNT", "1"}})); });
  wait_until("the first run's files to go", [&] { return stored_folders().empty(); });
}

TEST_F(JobStoreTest, ClientsThatOutliveTheirDaemonKeepTheirEventsToThemselves) {
  keep_a_counter();
  in_process([&] { connect_in_step(2); });
  const auto event = look_in().open_event("kept", 0s);
  end_step(2);
  run_step([](const Client&) {});
  run_step([](const Client& client) {
    EXPECT_THAT([&] { return client.open_event("kept", 0s); }, fails_with<NotFound>("lost with its daemon"));
  });
  EXPECT_EQ(event.record(host), Ticket{2});
}

TEST_F(JobStoreTest, DamagedFilesCostOnlyWhatTheyHeld) {
  for (const std::string name : {"table", "journal/1", "journal/0"}) {
    SCOPED_TRACE(name);
    keep_a_counter();
    std::ofstream(stored_folders().at(0) / name) << "{not what it was\n";
    const fs::path damaged = stored_folders().at(0);
    run_step(expect_no_counter);
    EXPECT_FALSE(fs::exists(damaged));
  }
}

TEST_F(JobStoreTest, MemoryThatWasNotStoredIsReportedUntilItsNameIsUsedAgain) {
  run_step([](const Client& client) {
    const auto slots = std::make_shared<SharedBuffer>(client.create_buffer({}, 1 << 20, host));
    const auto channel = client.create_channel("results", 8, slots, {.keep = true});
    const auto memory = client.create_buffer("memory", 8, host);
    const auto kept_later = client.create_buffer("memory", 8, host, {.keep = true, .exist_ok = true});
  });
  run_step([](const Client&) {});
  run_step([](const Client& client) {
    EXPECT_THAT([&] { return client.open_channel("results", 0s); }, fails_with<NotFound>("lost", "cuevd &"));
    EXPECT_THAT([&] { return client.open_buffer("memory", 1ms); }, fails_with<NotFound>("lost", "cuevd &"));
    client.remove("results");
    EXPECT_EQ(first_word(client.create_buffer("memory", 8, host).data()), 0);
  });
  wait_until("the files to go", [&] {
    run_step([](const Client& client) {
      EXPECT_THAT([&] { return client.open_buffer("memory", 0s); },
                  testing::ThrowsMessage<NotFound>(testing::Not(testing::HasSubstr("lost"))));
    });
    return stored_folders().empty();
  });
}

TEST_F(JobStoreTest, AFullDevShmCostsNothingThatIsStored) {
  const Signal is_refused;
  in_process([&] {
    if (!mount_own_dev_shm("size=320m")) return is_refused.raise();
    const auto client = connect_in_step(0);
    client.create_counter("kept", {.keep = true}).record(host);
    std::ofstream filler("/dev/shm/filler");
    for (const std::string chunk(1 << 20, 'x'); filler << chunk;) {
    }
    for (int count = 0; count < 100; ++count) client.create_counter().record(host);
    EXPECT_EQ(fs::space("/dev/shm").free, 0);
    EXPECT_THAT(stored_folders(), SizeIs(1));
  });
  if (is_refused.raised()) GTEST_SKIP() << "this user cannot mount a /dev/shm";
}

// Docker's is this small.
TEST_F(JobStoreTest, ASmallDevShmIsLeftAlone) {
  const Signal is_refused;
  in_process([&] {
    if (!mount_own_dev_shm("size=64m")) return is_refused.raise();
    const auto memory = connect_in_step(0).create_buffer("memory", 128 << 20, host, {.keep = true});
    std::memset(memory.data(), 1, memory.size());
    EXPECT_EQ(fs::space("/dev/shm").free, 64 << 20);
  });
  if (is_refused.raised()) GTEST_SKIP() << "this user cannot mount a /dev/shm";
}

// A later job cleans up after this one. Its `squeue` leaves out no job but those that a test says have ended.
class EndedJobTest : public JobStoreTest {
 protected:
  void SetUp() override {
    JobStoreTest::SetUp();
    keep_a_counter();
    left = stored_folders().at(0);
    fs::create_directory(ended);  // its removal shows that Slurm has answered
  }

  void TearDown() override {
    daemon::remove_job_folder(ended);
    JobStoreTest::TearDown();
  }

  void start_later_job(const std::string& squeue) {
    const std::string program = folder / "squeue";
    std::ofstream(program) << "#!/bin/sh\n" << squeue << '\n';
    fs::permissions(program, fs::perms::owner_all);
    in_process([&] {
      connect({{"SLURM_JOB_ID", "1"},
               {"CUEV_SOCKET", folder / "later.sock"},
               {"SQUEUE_PARTITION", "another"},
               {"PATH", folder.path().native() + ':' + support::environment("PATH")}});
    });
  }

  static std::string listing_all_but(const std::string& pattern) {
    return support::format(
        R"(echo 1; [ -n "$SQUEUE_PARTITION" ] || ls /dev/shm | sed -n 's/^cuev-job-\([0-9]*\)-.*/\1/p' | grep -vxE '{}'; true)",
        pattern);
  }

  std::string ended_job = support::format("{}000000000", ::getpid());
  fs::path ended = support::format("/dev/shm/cuev-job-{}-0-0", ended_job);
  fs::path left;
};

TEST_F(EndedJobTest, ItsFilesGoWithTheUsersNextJob) {
  start_later_job(listing_all_but(job));
  wait_until("its folder to go", [&] { return !fs::exists(left); });
}

TEST_F(EndedJobTest, AJobBetweenTwoStepsKeepsItsFiles) {
  start_later_job(listing_all_but(ended_job));
  wait_until("the other folder to go", [&] { return !fs::exists(ended); });
  wait_until("the daemon to end", [] { return ::waitpid(-1, nullptr, WNOHANG) < 0; });
  run_step([](const Client& client) { EXPECT_EQ(client.open_event("kept", 0s).issued(), Ticket{1}); });
}

TEST_F(EndedJobTest, WithNoAnswerFromSlurmItsFilesGoAfterADayUnused) {
  const fs::path mark = left / "unused";
  for (const char* squeue : {"echo 1; exit 1", "echo 2"}) {
    start_later_job(squeue);
    wait_until("the mark", [&] { return fs::exists(mark); });
    end_every_daemon();
    fs::last_write_time(mark, fs::file_time_type::clock::now() - 23h);
    run_step([&](const Client& client) {
      EXPECT_EQ(client.open_event("kept", 0s).issued(), Ticket{1});
      std::error_code is_gone;  // or another test's daemon has just made a new one
      EXPECT_TRUE(fs::last_write_time(mark, is_gone) > fs::file_time_type::clock::now() - 1h || is_gone);
    });
  }
  std::ofstream(mark).close();
  fs::last_write_time(mark, fs::file_time_type::clock::now() - 25h);
  start_later_job("exit 127");
  wait_until("its folder to go", [&] { return !fs::exists(left); });
}

class CudaJobStoreTest : public JobStoreTest {
  void SetUp() override {
    if (Device::count() == 0) GTEST_SKIP() << "there is no GPU";
    JobStoreTest::SetUp();
  }
};

TEST_F(CudaJobStoreTest, StreamsOfALaterStepUseStoredEventsAndPinnedMemory) {
  run_step([](const Client& client) {
    TestStream stream(0);
    const auto memory = client.create_buffer("memory", 4096, host, {.keep = true});
    memory.pin();
    const auto event = client.create_event("ipc", Device::ordinal(0), {.keep = true});
    static_cast<void>(event.ipc_handle());
    stream.store(memory.data(), 42);
    stream.record(event);
    stream.record(client.create_counter("counter", {.keep = true}));
    stream.finish();
  });
  run_step([](const Client& client) {
    TestStream stream(0);
    const auto memory = client.open_buffer("memory", 0s);
    memory.pin();
    for (const char* name : {"ipc", "counter"}) {
      const auto event = client.open_event(name, 0s);
      stream.block(event, Ticket{1});
      EXPECT_EQ(stream.record(event), Ticket{2});
      event.synchronize(Ticket{2}, kLongTimeout);
    }
    const auto& seen = stream.load(memory.data());
    stream.finish();
    EXPECT_EQ(seen, 42);
  });
}

TEST_F(CudaJobStoreTest, WhatWasOnAGpuIsReportedAsLost) {
  run_step([](const Client& client) {
    TestStream stream(0);
    const auto memory = client.create_buffer("memory", 4096, Device::ordinal(0), {.keep = true});
    const auto channel = client.create_channel("results", 8, Device::ordinal(0), {.keep = true});
    const QueuePart part{memory.data(), 4096, true};
    client.create_queue("jobs").put({&part, 1});
    client.create_counter("kept", {.keep = true}).record(host);
  });
  run_step([](const Client& client) {
    EXPECT_THAT([&] { return client.open_buffer("memory", 0s); }, fails_with<NotFound>("GPU memory"));
    EXPECT_THAT([&] { return client.open_channel("results", 0s); }, fails_with<NotFound>("GPU memory"));
    EXPECT_THAT([&] { return client.create_queue("jobs"); },
                fails_with<NotFound>("items are gone", "GPU memory"));
    put_number(client.create_queue("jobs"), 1);
    EXPECT_EQ(client.open_event("kept", 0s).issued(), Ticket{1});
  });
}

}  // namespace
}  // namespace cuev::test
