// What the daemon and the library do for whoever looks into a job. tests/python has cuevctl's own output.

#include <future>

#include "support/format.hpp"
#include "tests/harness/fixtures.hpp"
#include "tests/harness/messages.hpp"

namespace cuev::test {
namespace {

using testing::HasSubstr;
using testing::Not;

std::string run_ctl(const Daemon& daemon, std::vector<std::string> arguments,
                    const Environment& environment = {}) {
  arguments.insert(arguments.begin(), {built("cuevctl"), "--socket", daemon.socket()});
  Program program(arguments, environment);
  EXPECT_EQ(program.finish(), 0) << program.err();
  return program.out();
}

using BreakTest = ModeTest;
CUEV_IN_EVERY_MODE(BreakTest);

TEST_P(BreakTest, FreesWaitersAndCompletesNothingThoughTheRecorderLivesOn) {
  const auto event = create("event", {.keep = true});
  const Signal gate;
  auto recorder = fork_process([&] {
    TestStream stream = make_stream();
    stream.record(event);
    stream.hold_until(gate);
    if (on_gpu()) stream.record(event);
    stream.finish();
    EXPECT_THAT([&] { stream.record(event); }, fails_with<PeerLost>("(cuevctl) broke it"));
  });
  wait_until("the records",
             [&] { return event.completed() == Ticket{1} && event.issued() == Ticket{on_gpu() ? 2U : 1U}; });
  auto waiter = std::async(std::launch::async, [&] { event.synchronize(Ticket{2}, kLongTimeout); });
  daemon.await_sleepers(1);
  run_ctl(daemon, {"break", "event"});
  EXPECT_THAT([&] { waiter.get(); }, fails_with<PeerLost>("ticket 2", "(cuevctl) broke it on request"));
  gate.raise();
  recorder.expect_success();
  EXPECT_EQ(event.completed(), Ticket{1});
  EXPECT_EQ(create("event").issued(), Ticket{0});
}

using CudaBreakTest = CudaTest;

TEST_F(CudaBreakTest, WhyShowsAStreamThatWaitsForTheGpuAndBreakReleasesIt) {
  const auto event = client.create_counter("event");
  const Signal gate;
  const Signal blocked;
  auto recorder = fork_gated_recorder(event, gate);
  auto waiter = fork_process([&] {
    const TestStream stream(0);
    stream.block(event, Ticket{1});
    const auto subscription = event.on_broken([](const PeerLost& /*error*/) {});
    blocked.raise();
    stream.finish();
  });
  blocked.await();
  EXPECT_THAT(run_ctl(daemon, {"why"}),
              testing::AllOf(HasSubstr(support::format("a stream of pid {}", waiter.pid())),
                             HasSubstr(support::format("the GPU has not finished it, on a stream of pid {}",
                                                       recorder.pid()))));
  run_ctl(daemon, {"break", "event"});
  waiter.expect_success();
  gate.raise();
  recorder.expect_success();
}

TEST_F(CudaBreakTest, AProducersStreamDoesNotWriteOverASlotThatIsStillBeingRead) {
  const auto channel = client.create_channel("channel", 8, Device::ordinal(0), {.slots = 1});
  const Signal queued;
  const Signal may_read;
  auto reader = fork_process([&] {
    TestStream stream(0);
    const auto consumer = channel.consumer();
    channel.synchronize(Ticket{1}, kLongTimeout);
    Message message = consumer.receive(stream.where(), kLongTimeout);
    stream.hold_until(may_read);
    const std::uint64_t& value = stream.load(message.data());
    message.release(stream.where());
    stream.finish();
    EXPECT_EQ(value, 1);
  });
  auto writer = fork_process([&] {
    TestStream stream(0);
    const auto producer = channel.producer();
    send(stream, producer, 1);
    send(stream, producer, 2);
    queued.raise();
    EXPECT_THROW(channel.synchronize(Ticket{2}, kLongTimeout), PeerLost);
    EXPECT_TRUE(stream.is_held_up());
    may_read.raise();
    stream.finish();
  });
  queued.await();
  run_ctl(daemon, {"break", "channel"});
  writer.expect_success();
  reader.expect_success();
}

using InspectionTest = DaemonTest;

TEST_F(InspectionTest, BreakingAChannelFailsBothEndsAndTheProducerGetsNoHeldSlot) {
  const auto channel = client.create_channel("channel", 8, host, {.slots = 1});
  const auto producer = channel.producer();
  const auto consumer = channel.consumer();
  producer.acquire(host).publish(host, 8);
  const auto held = consumer.receive(host);
  auto acquiring = std::async(std::launch::async, [&] { return producer.acquire(host, kLongTimeout); });
  auto receiving = std::async(std::launch::async, [&] { return consumer.receive(host, kLongTimeout); });
  daemon.await_sleepers(2);
  for (const char* command : {"status", "list", "why", "metrics"}) EXPECT_NE(run_ctl(daemon, {command}), "");
  run_ctl(daemon, {"break", "channel"});
  EXPECT_THAT([&] { acquiring.get(); }, fails_with<PeerLost>("broke it"));
  EXPECT_THAT([&] { receiving.get(); }, fails_with<PeerLost>("broke it"));
  EXPECT_NO_THROW(static_cast<void>(client.create_channel("channel", 8, host)));
}

TEST_F(InspectionTest, WhyNamesARecorderThatIsInsideRecord) {
  const auto event = client.create_counter("event");
  proto::HalfWord& owner = daemon.table().issue(0).owner;
  owner = 1;  // this process's holder entry
  auto recorder = fork_process([&] { event.record(host); });
  daemon.await_sleepers(1);
  EXPECT_THAT(run_ctl(daemon, {"why"}),
              HasSubstr(support::format(
                  "its turn to record event \"event\": pid {} (cuev-tests) is inside record", ::getpid())));
  owner = 0;
  recorder.expect_success();
}

TEST_F(InspectionTest, MissingNameSuggestsSimilarOnesOfItsKind) {
  const std::array events{client.create_counter("job42/ready"), client.create_counter("job42/done")};
  const auto buffer = client.create_buffer("job42/reads", 8, host);
  for (const char* slip : {"job42/raedy", "job42/Ready", "job4/read", "ready", "another/ready"}) {
    for (const auto timeout : {0ms, 5ms}) {
      EXPECT_THAT([&] { return client.open_event(slip, timeout); },
                  fails_with<NotFound>("; did you mean \"job42/ready\"?"));
    }
  }
  EXPECT_THAT([&] { return client.open_buffer("job42/read", 0s); },
              fails_with<NotFound>("mean \"job42/reads\"?"));
  EXPECT_THAT([&] { return client.open_event("unrelated", 0s); },
              testing::ThrowsMessage<NotFound>(Not(HasSubstr("mean"))));
}

TEST_F(InspectionTest, WaitsAreRangesForAProfiler) {
  const auto event = client.create_counter("event");
  event.record(host);
  EXPECT_EQ(run_ctl(daemon, {"wait", "event", "1"}, {{"NVTX_INJECTION64_PATH", built("cuev_profiler.so")}}),
            "domain cuev\npush synchronize event, 1\npop\n1\n");
}

TEST_F(InspectionTest, InspectorThatLeavesBeforeItsSnapshotsCostsNothing) {
  const std::size_t before = descriptors_of(daemon.pid());
  std::string requests;
  for (int id = 1; id <= 100; ++id)
    requests += proto::encode(proto::Request{static_cast<std::uint64_t>(id), proto::TakeSnapshot{}});
  RawClient(daemon.socket()).send(requests);
  wait_until("a snapshot", [&] {
    return Program({built("cuevctl"), "status", "--socket", daemon.socket()}).finish() == 0;
  });
  wait_until("the descriptors", [&] { return descriptors_of(daemon.pid()) <= before; });
}

}  // namespace
}  // namespace cuev::test
