// The daemon is ended with the step, job or container that started it, while others still use it.
#include <sys/wait.h>

#include <random>
#include <thread>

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

std::uint64_t& word_in(const SharedBuffer& buffer) { return *static_cast<std::uint64_t*>(buffer.data()); }

// The daemon is in step 0.
class StandbyTest : public DetachedTest {
 protected:
  void SetUp() override {
    in_process([&] { connect_in_step(0).create_counter("kept", {.keep = true}).record(host); });
  }

  void pass_through_step(int step) {
    in_process([&] { connect_in_step(step); });
  }

  static std::vector<pid_t> standbys() { return detached("--stand-by"); }

  // It leaves only once it holds nothing.
  void expect_no_leak() {
    in_process([&] { look_in().remove("kept"); });
    wait_until("every daemon to end", [] { return ::waitpid(-1, nullptr, WNOHANG) < 0; });
    EXPECT_TRUE(fs::is_empty(fs::path(socket).parent_path()));
  }
};

TEST_F(StandbyTest, EachOtherStepHasOneAndAllEndWithAnIdleDaemon) {
  pass_through_step(0);
  in_process([&] { connect_in_step(1, {{"CUEV_AUTOSTART", "0"}}); });
  EXPECT_THAT(standbys(), IsEmpty());
  for (const int step : {1, 2, 1}) pass_through_step(step);
  EXPECT_THAT(standbys(), SizeIs(2));
  expect_no_leak();
}

TEST_F(StandbyTest, ADaemonThatWasStartedOnPurposeWantsNone) {
  const Successor by_hand(socket + "2");
  in_process([&] { connect_in_step(1, {{"CUEV_SOCKET", socket + "2"}}); });
  EXPECT_THAT(standbys(), IsEmpty());
}

TEST_F(StandbyTest, WithNoneLeftTheDaemonsDeathShowsAsEver) {
  pass_through_step(1);
  const auto unrecorded = look_in().create_counter();
  end_step(1);
  end_step(0);
  EXPECT_THROW(unrecorded.synchronize(Ticket{1}, kLongTimeout), DaemonLost);
}

class StepEndTest : public StandbyTest, public testing::WithParamInterface<int> {};
INSTANTIATE_TEST_SUITE_P(, StepEndTest, testing::Values(SIGKILL, SIGTERM), [](const auto& signal) {
  return signal.param == SIGKILL ? "Killed" : "Terminated";
});

TEST_P(StepEndTest, NamesTokensChannelsAndWaitsAllCarryOn) {
  const Signal made;
  const Signal over;
  auto server = fork_process([&] {
    const auto client = connect_in_step(1);
    const auto channel = client.create_channel("batches", 8, host);
    const auto producer = channel.producer();
    const auto memory = client.create_buffer("memory", 8, host);
    word_in(memory) = 42;
    made.raise();
    EXPECT_EQ(client.open_event("later", kLongTimeout).name(), "later");
    producer.wait_for_consumers(1, kLongTimeout);
    auto slot = producer.acquire(host, kLongTimeout);
    *static_cast<std::uint64_t*>(slot.data()) = 43;
    slot.publish(host, 8);
    over.await();
  });
  made.await();
  const auto client = look_in();
  const Token token = [&] {
    const auto unheld = client.create_buffer({}, 8, host);
    word_in(unheld) = 44;
    return unheld.share();
  }();
  const auto timed = client.create_counter("timed", {.timing = true});
  timed.record(host);

  end_step(0, GetParam());
  const auto later = client.create_counter("later");
  EXPECT_EQ(word_in(client.open_buffer(token)), 44);
  EXPECT_THROW(static_cast<void>(client.create_counter("kept")), AlreadyExists);
  in_process([&] {
    const auto newcomer = connect_in_step(2);
    EXPECT_EQ(newcomer.open_event("kept", 0s).record(host), Ticket{2});
    EXPECT_TRUE(newcomer.open_event("timed", 0s).timing());
    EXPECT_EQ(word_in(newcomer.open_buffer("memory", 0s)), 42);
    const auto channel = newcomer.open_channel("batches", 0s);
    EXPECT_THROW(static_cast<void>(channel.producer()), AlreadyExists);
    const auto consumer = channel.consumer();
    auto message = consumer.receive(host, kLongTimeout);
    EXPECT_EQ(*static_cast<const std::uint64_t*>(message.data()), 43);
    message.release(host);
  });
  over.raise();
  server.expect_success();
}

TEST_P(StepEndTest, AQueueKeepsItsItemsAndWhoIsStillToCome) {
  in_process([&] { put_number(connect_in_step(1).create_queue("jobs"), 1); });
  const auto client = look_in();
  const auto queue = client.open_queue("jobs");
  const Token token = queue.share();
  end_step(0, GetParam());
  EXPECT_EQ(get_number(queue), 1);
  wait_until("the segment to go", [&] { return queue.memory_bytes() == 0; });
  EXPECT_THROW(static_cast<void>(queue.next(1ms)), TimeoutError);
  put_number(client.open_queue(token), 2);
  EXPECT_EQ(get_number(queue), 2);
  EXPECT_FALSE(queue.next(kLongTimeout));
}

TEST_F(StandbyTest, WhoeverClosedOrDiedAsTheDaemonWentIsToldApart) {
  pass_through_step(1);
  const auto client = look_in();
  const Signal paused;
  const auto recorder_of = [&](const char* name) {
    return fork_process([&, name] {
      const auto event = client.create_counter(name);
      event.record(host);
      paused.await();
    });
  };
  auto closing = recorder_of("closing");
  auto dying = recorder_of("dying");
  const auto closed = client.open_event("closing", kLongTimeout);
  const auto lost = client.open_event("dying", kLongTimeout);
  lost.synchronize(Ticket{1}, kLongTimeout);
  ::kill(daemon_pid(), SIGSTOP);
  await_stopped(daemon_pid());
  dying.kill();
  paused.raise();
  closing.expect_success();
  end_step(0);
  EXPECT_THROW(closed.synchronize(Ticket{2}, kLongTimeout), Closed);
  EXPECT_THAT([&] { lost.synchronize(Ticket{2}, kLongTimeout); },
              fails_with<PeerLost>(support::format("pid {}", dying.pid())));
}

TEST_F(StandbyTest, OneThatWasStoppedHoldsNobodyUpAndCatchesUp) {
  pass_through_step(1);
  const pid_t standby = standbys().at(0);
  const auto client = look_in();
  auto early = client.create_buffer({}, 8, host);
  ::kill(standby, SIGSTOP);
  await_stopped(standby);
  early.close();
  for (int i = 0; i < 2000; ++i) client.create_buffer({}, 8, host).close();
  const auto late = client.create_buffer("late", 16, host);
  word_in(late) = 42;
  wait_until("the daemon to free what it could not send", [&] { return descriptors_of(daemon_pid()) < 100; });

  ::kill(standby, SIGCONT);
  wait_until("it to hold that buffer alone", [&] {
    struct stat status {};
    std::vector<off_t> sizes;
    for (const auto& fd : fs::directory_iterator(support::format("/proc/{}/fd", standby))) {
      std::error_code closed;
      if (fs::read_symlink(fd, closed).native().find("cuev-buffer") != std::string::npos &&
          ::stat(fd.path().c_str(), &status) == 0) {
        sizes.push_back(status.st_size);
      }
    }
    return sizes == std::vector<off_t>{16};
  });
  end_step(0);
  in_process([&] { EXPECT_EQ(word_in(look_in().open_buffer("late", 0s)), 42); });
}

// Every kind of request, each checked by the next. A lost one hangs, and a repeated one fails or leaks.
void make_requests(const Client& client, const std::string& name, std::uint64_t round) {
  auto event = client.create_counter(name, {.recorder = true});
  const auto waiter = client.open_event(event.share());
  EXPECT_EQ(event.record(host), Ticket{1});
  event.close();
  EXPECT_THROW(waiter.synchronize(Ticket{2}, kLongTimeout), Closed);
  client.remove(name);

  word_in(client.create_buffer(name, 8, host, {.keep = true})) = round;
  EXPECT_EQ(word_in(client.open_buffer(name, 0s)), round);
  client.remove(name);

  const auto channel = client.create_channel(name, 8, host);
  const auto consumer = channel.consumer();
  auto producer = channel.producer();
  producer.acquire(host, kLongTimeout).publish(host, 8);
  consumer.receive(host, kLongTimeout).release(host);
  producer.close();
  EXPECT_THROW(static_cast<void>(consumer.receive(host, kLongTimeout)), EndOfStream);
}

// CUEV_TEST_KILLS makes it longer.
TEST_F(StandbyTest, DaemonsThatAreKilledInTheMiddleOfRequestsLoseAndRepeatNone) {
  const std::string wanted = support::environment("CUEV_TEST_KILLS");
  const int kills = wanted.empty() ? 25 : std::stoi(wanted);
  const Signal over;
  const Shared<std::array<std::atomic<std::uint64_t>, 3>> rounds;
  std::vector<Child> workers;
  for (auto& round : *rounds) {
    workers.push_back(fork_process([&] {
      const auto client = look_in();
      const std::string name = support::format("worker {}", ::getpid());
      const auto first = client.create_counter();
      while (!over.raised() && !HasFailure()) make_requests(client, name, ++round);
      EXPECT_NO_THROW(static_cast<void>(client.open_event(first.name(), 0s)));
    }));
  }
  std::mt19937 random(1);
  for (int step = 0; step < kills; ++step) {
    pass_through_step(step + 1);
    for (const auto& round : *rounds)
      wait_until("new work", [&, before = round.load()] { return round > before; });
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 2000));  // the moment of the kill
    end_step(step, step % 5 == 4 ? SIGTERM : SIGKILL);
  }
  over.raise();
  for (auto& worker : workers) worker.expect_success();
  expect_no_leak();
}

TEST_P(StepEndTest, OfSeveralOneTakesOverAndTheRestFollowItWithTheWaitingRequests) {
  for (const int step : {1, 2, 3, 4}) pass_through_step(step);
  RawClient waiter(socket);
  waiter.greet();
  waiter.send(proto::encode(proto::Request{2, proto::OpenByName{.name = "later", .wait = true}}) +
              proto::encode(proto::Request{3, proto::OpenByName{.name = "kept"}}));
  EXPECT_EQ(waiter.receive().value().id(), 3);
  const auto client = look_in();
  for (std::uint64_t death = 1; death <= 4; ++death) {
    end_adopted(daemon_pid(), GetParam());
    EXPECT_EQ(client.open_event("kept", 0s).record(host), Ticket{1 + death});
  }
  EXPECT_THAT(detached(), SizeIs(1));
  const auto later = client.create_counter("later");
  // The last reply may come twice.
  wait_until("the open's answer", [&] { return waiter.receive_as<proto::Opened>().object.name == "later"; });
}

TEST_F(StandbyTest, WhatAWholeJobLeavesGoesWithTheNextDaemon) {
  pass_through_step(1);
  const pid_t standby = standbys().at(0);
  ::kill(standby, SIGSTOP);
  await_stopped(standby);
  end_step(0, SIGTERM);
  const auto run_another_job = [&] { const Successor next(socket + "2"); };
  run_another_job();
  EXPECT_TRUE(fs::exists(socket));
  end_step(1);
  run_another_job();
  EXPECT_TRUE(fs::is_empty(fs::path(socket).parent_path()));
}

TEST_F(StandbyTest, OneThatWasBehindLosesOnlyTheBuffersThatItNeverGot) {
  pass_through_step(1);
  const pid_t standby = standbys().at(0);
  const auto client = look_in();
  ::kill(standby, SIGSTOP);
  await_stopped(standby);
  std::vector<SharedBuffer> buffers;
  while (buffers.size() < 700)
    buffers.push_back(client.create_buffer(std::to_string(buffers.size()), 8, host));
  const Token token = buffers.back().share();
  end_step(0);
  ::kill(standby, SIGCONT);
  word_in(buffers.front()) = word_in(buffers.back()) = 42;
  EXPECT_EQ(word_in(client.open_buffer("0", 0s)), 42);
  EXPECT_THROW(static_cast<void>(client.open_buffer(token)), NotFound);
  EXPECT_EQ(word_in(client.create_buffer("699", 8, host)), 0);
}

TEST_F(StandbyTest, ARequestThatTheDaemonNeverReadKeepsItsDescriptor) {
  pass_through_step(1);
  RawClient raw(socket);
  raw.greet();
  ::kill(daemon_pid(), SIGSTOP);
  await_stopped(daemon_pid());
  proto::Request request{.id = 2,
                         .operation = proto::Create{.kind = proto::Kind::buffer,
                                                    .gpu = "GPU-00000000-0000-0000-0000-000000000000",
                                                    .bytes = 8,
                                                    .self_made = true},
                         .has_fd = true};
  raw.send(proto::encode(request));  // as if the kernel had refused its descriptor
  request.id = 3;
  proto::send_some(raw.fd(), proto::encode(request), support::create_sealed_memory("memory", 8).get());
  end_step(0);
  EXPECT_EQ(raw.receive_as<proto::Failure>().type, "limit_exceeded");
  EXPECT_TRUE(raw.receive().value().has_fd());
}

TEST_F(StandbyTest, AnInspectorThatTurnsIntoOneHarmsNobody) {
  for (const auto& operation :
       std::array<proto::Operation, 2>{proto::OfferGpu{}, proto::StandBy{"elsewhere", 1}}) {
    RawClient raw(socket);
    raw.send(proto::encode(proto::Request{1, proto::TakeSnapshot{}}) +
             proto::encode(proto::Request{2, operation}));
    raw.receive();
  }
  RawClient inspector(socket);
  inspector.send(proto::encode(proto::Request{1, proto::TakeSnapshot{}}));
  EXPECT_TRUE(inspector.receive().value().has_fd());
}

class CudaStandbyTest : public StandbyTest {
  void SetUp() override {
    if (Device::count() == 0) GTEST_SKIP() << "there is no GPU";
    StandbyTest::SetUp();
  }
};

TEST_F(CudaStandbyTest, GpuBuffersAndIpcEventsOutliveTheDaemonThatMadeThem) {
  pass_through_step(1);
  const auto client = look_in();
  const auto event = client.create_event("event", Device::ordinal(0));
  const auto memory = client.create_buffer("memory", 4096, Device::ordinal(0));
  const auto files = driver::files_of(daemon_pid());
  const Signal gate;
  auto producer = fork_process([&] {
    TestStream stream(0);
    void* cell = memory.data();
    event.synchronize(stream.record(event), kLongTimeout);
    stream.hold_until(gate);
    stream.store(cell, 42);
    stream.record(event);
    stream.finish();
    event.synchronize(stream.record(event), kLongTimeout);
  });
  wait_until("the record", [&] { return event.issued() == Ticket{2}; });
  end_step(0);
  in_process([&] {
    const auto mapped = look_in().open_buffer("memory", 0s);
    TestStream stream(0);
    const void* cell = mapped.data();
    stream.block(look_in().open_event("event", 0s), Ticket{2});
    const auto& seen = stream.load(cell);
    EXPECT_TRUE(stream.is_held_up());
    gate.raise();
    stream.finish();
    EXPECT_EQ(seen, 42);
    EXPECT_EQ(stream.record(look_in().create_event()), Ticket{1});
    stream.finish();
  });
  producer.expect_success();
  EXPECT_FALSE(fs::exists(files.at(0)));
}

}  // namespace
}  // namespace cuev::test
