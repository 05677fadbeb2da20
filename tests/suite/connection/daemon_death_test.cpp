// What happens when the daemon stops or dies.

#include <fstream>
#include <future>

#include "support/format.hpp"
#include "tests/harness/fixtures.hpp"
#include "tests/harness/messages.hpp"

namespace cuev::test {
namespace {

namespace fs = std::filesystem;

// A recorder that opens "event", and does `then` once `go` is raised.
Child fork_recorder(const Client& client, const Signal& go, const std::function<void(SharedEvent&)>& then) {
  const Signal opened;
  auto recorder = fork_process([&] {
    auto event = client.open_event("event", {.recorder = true});
    opened.raise();
    go.await();
    then(event);
  });
  opened.await();
  return recorder;
}

class DaemonDeathTest : public DaemonTest {
 protected:
  Signal go;
};

TEST_F(DaemonDeathTest, CountersCarryOnAndStillSayHowTheRecorderLeft) {
  const auto event = client.create_counter("event");
  const Signal seen;
  auto recorder = fork_recorder(client, go, [&](SharedEvent& same) {
    same.record(host);
    same.close();
    seen.await();
  });
  daemon.kill();
  EXPECT_THROW(event.synchronize(Ticket{1}, 100ms), TimeoutError);
  go.raise();
  event.synchronize(Ticket{1}, kLongTimeout);
  EXPECT_THAT([&] { event.synchronize(Ticket{2}, kLongTimeout); },
              fails_with<Closed>(support::format("pid {}", recorder.pid())));
  seen.raise();
  recorder.expect_success();
  EXPECT_EQ(event.record(host), Ticket{2});
}

TEST_F(DaemonDeathTest, HoldersNoticeARecordersDeathWhetherItCameBeforeOrAfter) {
  const auto event = client.create_counter("event");
  const auto earlier = client.create_counter("earlier");
  auto recorder = fork_recorder(client, go, [](SharedEvent& /*same*/) {});
  auto first = fork_process([&] {
    earlier.record(host);
    wait_to_be_killed();
  });
  earlier.synchronize(kLongTimeout);
  daemon.pause();
  first.kill();
  daemon.kill();
  EXPECT_THROW(earlier.synchronize(Ticket{2}, kLongTimeout), PeerLost);
  EXPECT_FALSE(event.query());
  recorder.kill();
  EXPECT_THAT([&] { event.synchronize(kLongTimeout); },
              fails_with<PeerLost>(support::format("pid {}", recorder.pid()), "cuev-tests", "died"));
}

TEST_F(DaemonDeathTest, AHolderThatHadNotRecordedYetStillCan) {
  const auto event = client.create_counter("event");
  const Signal opened;
  auto recorder = fork_process([&] {
    const auto same = client.open_event("event");
    opened.raise();
    go.await();
    same.record(host);
  });
  opened.await();
  daemon.stop();
  EXPECT_THROW(event.synchronize(100ms), TimeoutError);
  go.raise();
  event.synchronize(kLongTimeout);
  recorder.expect_success();
}

TEST_F(DaemonDeathTest, WaitsThatNobodyIsLeftToEndGiveDaemonLost) {
  const auto event = client.create_counter("event");
  const auto expect_end = [&](WaitPolicy policy) {
    EXPECT_THAT([&] { event.synchronize({}, kLongTimeout, policy); },
                fails_with<DaemonLost>("\"event\"", "no recorder"));
  };
  auto waiter = fork_process([&] { expect_end(WaitPolicy::spin); });
  auto waiting_here = std::async(std::launch::async, expect_end, WaitPolicy::sleep);
  daemon.await_sleepers(2);
  daemon.kill();
  waiter.expect_success();
  waiting_here.get();
  EXPECT_EQ(event.record(host), Ticket{1});
  EXPECT_FALSE(event.query(Ticket{2}));
}

TEST_F(DaemonDeathTest, AKeptEventStillNeverGivesClosed) {
  const auto event = client.create_counter("event", {.keep = true});
  auto recorder = fork_recorder(client, go, [](SharedEvent& same) { same.record(host); });
  daemon.kill();
  go.raise();
  EXPECT_THROW(event.synchronize(Ticket{2}, kLongTimeout), DaemonLost);
  recorder.expect_success();
}

TEST_F(DaemonDeathTest, ARecorderThatNeverGotItsAnswerHoldsNobodyUp) {
  const auto event = client.create_counter("event");
  const Signal connected;
  auto opener = fork_process([&] {
    const auto other = client.create_counter();
    connected.raise();
    wait_to_be_killed();
  });
  connected.await();
  // What the daemon does for an open with recorder=true, short of answering.
  const proto::Table& table = daemon.table();
  daemon.pause();
  table.header().holders_used = 3;
  table.holder(2).generation = table.holder(0).generation.load();
  table.holder(2).recorder = 1;
  table.holder(2).client = table.holder(1).client.load();
  daemon.kill();
  EXPECT_THROW(event.synchronize(kLongTimeout), DaemonLost);
}

TEST_F(DaemonDeathTest, OldReferencesNeverReachANewDaemonsEvents) {
  const auto old = client.create_counter("event");
  const Token token = old.share();
  old.record(host);
  daemon.kill();
  const Successor successor(daemon.socket());
  const auto fresh = client.create_counter("event");  // with the same slot and generation
  EXPECT_EQ(old.record(host), Ticket{2});
  EXPECT_EQ(fresh.issued(), Ticket{0});
  EXPECT_THROW(static_cast<void>(client.open_event(token)), NotFound);
  EXPECT_THROW(static_cast<void>(old.share()), DaemonLost);
  in_process([&] { EXPECT_THROW(old.record(host), Closed); });
}

TEST_F(DaemonDeathTest, NothingOfAnOldDaemonStaysOnceItsObjectsAreClosed) {
  const std::size_t before = descriptors_of(::getpid());
  auto event = client.create_counter();
  auto channel = client.create_channel({}, 8, host);
  daemon.kill();
  const Successor successor(daemon.socket());
  client.create_counter().close();
  EXPECT_GT(descriptors_of(::getpid()), before);
  event = client.create_counter();
  channel = client.create_channel({}, 8, host);
  channel.close();
  wait_until("the old session to end", [&] { return descriptors_of(::getpid()) == before; });
}

TEST_F(DaemonDeathTest, AChannelCarriesOnEvenIfItsProducerHadNotSeenTheConsumerYet) {
  const auto channel = client.create_channel("channel", 8, host, {.slots = 2});
  const auto producer = channel.producer();
  const Signal joined;
  auto consumer = fork_process([&] {
    TestStream stream(std::nullopt);
    const auto end = channel.consumer();
    joined.raise();
    for (std::uint64_t value = 1; value <= 100; ++value) ASSERT_EQ(receive(stream, end), value);
    go.raise();
    wait_to_be_killed();
  });
  joined.await();
  daemon.kill();
  TestStream stream(std::nullopt);
  for (std::uint64_t value = 1; value <= 102; ++value) send(stream, producer, value);
  go.await();
  consumer.kill();
  EXPECT_THAT([&] { return producer.acquire(host, kLongTimeout); },
              fails_with<PeerLost>(support::format("pid {}", consumer.pid())));
}

TEST_F(DaemonDeathTest, AChannelThatStillLacksAnEndSaysSo) {
  const auto unproduced = client.create_channel({}, 8, host);
  const auto consumer = unproduced.consumer();
  const auto producer = client.create_channel({}, 8, host).producer();
  auto receiving = std::async(std::launch::async, [&] { return consumer.receive(host, kLongTimeout); });
  daemon.await_sleepers(1);
  daemon.kill();
  receiving.wait();
  EXPECT_THAT([received = receiving.share()] { received.get(); }, fails_with<DaemonLost>("lacks a producer"));
  EXPECT_THAT([&] { producer.wait_for_consumers(1, kLongTimeout); },
              fails_with<DaemonLost>("lacks a consumer"));
  EXPECT_THROW(static_cast<void>(producer.acquire(host, kLongTimeout)), DaemonLost);
}

class StopTest : public ModeTest {};
CUEV_IN_EVERY_MODE(StopTest);

TEST_P(StopTest, SigtermEndsOnlyIpcEventsAndLeavesNoFile) {
  const auto event = create("event");
  const Signal stopped;
  auto other = fork_process([&] {
    const auto stream = make_stream();
    event.synchronize(stream.record(event), kLongTimeout);
    stopped.await();
    EXPECT_TRUE(event.query(Ticket{1}));
    if (GetParam() != Mode::Ipc) return event.synchronize(stream.record(event), kLongTimeout);
    EXPECT_THROW(event.synchronize(Ticket{2}, kLongTimeout), DaemonLost);
    EXPECT_THAT([&] { stream.record(event); }, fails_with<DaemonLost>("\"event\""));
    EXPECT_THROW(stream.block(event, Ticket{1}), DaemonLost);
  });
  event.synchronize(Ticket{1}, kLongTimeout);
  EXPECT_EQ(driver::files_of(daemon.pid()).empty(), GetParam() != Mode::Ipc);

  EXPECT_EQ(daemon.stop(), 0);
  stopped.raise();
  other.expect_success();
  EXPECT_THAT(driver::files_of(daemon.pid()), testing::IsEmpty());
  EXPECT_TRUE(fs::is_empty(fs::path(daemon.socket()).parent_path()));
}

class CudaDaemonDeathTest : public CudaTest {
 protected:
  // Such as another container's process with the dead daemon's pid would have.
  std::string plant_namesake() {
    std::string path = support::format("/dev/shm/cuda.shm.{:x}.{:x}.77", ::geteuid(), daemon.pid());
    std::ofstream(path) << "not the daemon's";
    return path;
  }
};

TEST_F(CudaDaemonDeathTest, AWaiterThatHasClosedTheEventStillFreesItsStream) {
  auto event = client.create_counter("event");
  const Signal gate;
  const Signal blocked;
  auto recorder = fork_gated_recorder(event, gate);
  auto waiter = fork_process([&] {
    const TestStream stream(0);
    const auto other = client.create_counter({}, {.recorder = true});
    stream.block(client.open_event("event"), Ticket{1});
    blocked.raise();
    EXPECT_THAT([&] { other.synchronize(kLongTimeout); }, fails_with<PeerLost>("\"event\""));
    stream.finish();
  });
  blocked.await();
  event.close();
  daemon.kill();
  recorder.kill();
  waiter.expect_success();
}

TEST_F(CudaDaemonDeathTest, ANewDaemonRemovesItsPredecessorsFileAndNoOther) {
  const auto event = client.create_event();
  const auto own = driver::files_of(daemon.pid());
  ASSERT_EQ(own.size(), 1);
  Daemon neighbour;
  const auto neighbours_event = neighbour.connect().create_event();
  daemon.kill();
  const std::string namesake = plant_namesake();

  const Successor successor(daemon.socket());
  EXPECT_FALSE(fs::exists(own[0]));
  EXPECT_TRUE(fs::exists(namesake));
  EXPECT_EQ(driver::files_of(neighbour.pid()).size(), 1);
}

TEST_F(CudaDaemonDeathTest, TheNextJobsDaemonRemovesTheFileToo) {
  const auto event = client.create_event();
  const auto own = driver::files_of(daemon.pid());
  daemon.kill();
  EXPECT_TRUE(fs::exists(own.at(0)));
  const Successor next(daemon.socket() + "2");
  EXPECT_FALSE(fs::exists(own[0]));
}

TEST_F(CudaDaemonDeathTest, AFileThatTookTheOldOnesNameStays) {
  const auto event = client.create_event();
  const auto own = driver::files_of(daemon.pid());
  daemon.kill();
  fs::rename(plant_namesake(), own.at(0));
  const Successor successor(daemon.socket());
  EXPECT_TRUE(fs::exists(own[0]));
}

// As if the daemon had been killed inside the driver's call.
TEST_F(CudaDaemonDeathTest, AFileThatWasOnlyExpectedGoesByItsTime) {
  daemon.kill();
  const std::chrono::nanoseconds before = std::chrono::system_clock::now().time_since_epoch();
  const std::string file = plant_namesake();
  for (const auto expected_at : {before - 1h, before}) {
    EXPECT_TRUE(fs::exists(file));
    fs::create_directories(fs::path(daemon.socket()).parent_path());
    std::ofstream(daemon.socket() + ".lock")
        << "coming " << daemon.pid() << ' ' << expected_at.count() << '\n';
    const Successor successor(daemon.socket());
  }
  EXPECT_FALSE(fs::exists(file));
}

}  // namespace
}  // namespace cuev::test
