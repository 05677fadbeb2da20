// Waits for an event that nobody has recorded, or a channel that has had no producer.

#include "support/format.hpp"
#include "tests/harness/fixtures.hpp"
#include "tests/harness/messages.hpp"

namespace cuev::test {
namespace {

class FirstRecordTest : public DaemonTest {
 protected:
  // It closes the event if `leave` is raised.
  Child fork_creator(SharedEventOptions options = {}) {
    return fork_process([&] {
      const auto event = client.create_counter("event", options);
      leave.await();
    });
  }

  SharedEvent open() { return client.open_event("event", kLongTimeout); }

  Signal leave;
};

TEST_F(FirstRecordTest, TheCreatorsDeathEndsTheWaitAndANewRecorderCanCarryOn) {
  auto creator = fork_creator();
  const std::string pid = support::format("pid {}", creator.pid());
  const auto event = open();
  creator.kill();
  EXPECT_THAT([&] { event.synchronize(Ticket{1}, kLongTimeout); },
              fails_with<PeerLost>(pid, "died before the first record"));
  event.synchronize(event.record(host), 0s);
}

TEST_F(FirstRecordTest, SoDoesItsClose) {
  auto creator = fork_creator();
  const auto event = open();
  leave.raise();
  EXPECT_THAT([&] { event.synchronize(Ticket{1}, kLongTimeout); },
              fails_with<Closed>("closed it before the first record"));
  creator.expect_success();
}

TEST_F(FirstRecordTest, SoDoesTheDeathOfAWorkerThatTheWaitersOwnEventWasMeantFor) {
  const auto event = client.create_counter("event");
  auto worker = fork_process([&] {
    const auto same = open();
    wait_to_be_killed();
  });
  wait_until("the worker", [&] { return daemon.openings() == 2; });
  worker.kill();
  EXPECT_THROW(event.synchronize(Ticket{1}, kLongTimeout), PeerLost);
}

TEST_F(FirstRecordTest, TheWaitGoesOnWhileAnotherHolderMayRecord) {
  auto creator = fork_creator();
  const auto event = open();
  const auto meant_to_record = open();
  creator.kill();
  wait_until("the daemon to see the death", [&] { return daemon.openings() == 2; });
  EXPECT_THROW(event.synchronize(Ticket{1}, 300ms), TimeoutError);
  event.synchronize(meant_to_record.record(host), 0s);
}

TEST_F(FirstRecordTest, AKeptEventOutlastsItsCreatorsClose) {
  auto creator = fork_creator({.keep = true});
  const auto event = open();
  leave.raise();
  creator.expect_success();
  EXPECT_THROW(event.synchronize(Ticket{1}, 300ms), TimeoutError);
}

TEST_F(FirstRecordTest, AnotherWaitersDeathEndsNothing) {
  const auto event = client.create_counter("event");
  auto waiter = fork_process([&] { open().synchronize(Ticket{1}, kLongTimeout); });
  daemon.await_sleepers(1);
  waiter.kill();
  wait_until("the daemon to see the death", [&] { return daemon.openings() == 1; });
  EXPECT_THROW(event.synchronize(Ticket{1}, 300ms), TimeoutError);
}

TEST_F(FirstRecordTest, AChannelsCreatorDyingBeforeItProducesEndsTheReceive) {
  auto creator = fork_process([&] {
    const auto channel = client.create_channel("channel", 8, host);
    wait_to_be_killed();
  });
  const std::string pid = support::format("pid {}", creator.pid());
  const auto consumer = client.open_channel("channel", kLongTimeout).consumer();
  creator.kill();
  EXPECT_THAT([&] { return consumer.receive(host, kLongTimeout); }, fails_with<PeerLost>("message 1", pid));
}

class FirstRecordWithNoDaemonTest : public DaemonTest {
 protected:
  // This process polls, and opens it twice, so that neither being alone nor being asleep ends the wait.
  void expect_the_wait_to_end_after(const std::function<void(SharedEvent&)>& departure) {
    const Signal created;
    const Signal leave;
    const auto creator = fork_process([&] {
      auto event = client.create_counter("event");
      created.raise();
      leave.await();
      departure(event);
      wait_to_be_killed();
    });
    created.await();
    const std::array events{client.open_event("event"), client.open_event("event")};
    daemon.kill();
    for (const auto& event : events) EXPECT_THROW(event.synchronize(Ticket{1}, 200ms), TimeoutError);
    leave.raise();
    EXPECT_THAT([&] { wait_until("the error", [&] { return events[0].query(Ticket{1}); }); },
                fails_with<DaemonLost>("has no recorder"));
  }
};

TEST_F(FirstRecordWithNoDaemonTest, TheCreatorsDeathEndsTheWait) {
  expect_the_wait_to_end_after([](SharedEvent& /*event*/) { ::_exit(0); });
}

TEST_F(FirstRecordWithNoDaemonTest, SoDoesItsClose) {
  expect_the_wait_to_end_after([](SharedEvent& event) { event.close(); });
}

TEST_F(FirstRecordWithNoDaemonTest, SoDoesItsFailure) {
  expect_the_wait_to_end_after([](SharedEvent& event) { event.abandon("a full disk"); });
}

using AbandonTest = DaemonTest;

TEST_F(AbandonTest, AnEventsWaitersGetTheCauseAsText) {
  auto recorder = client.create_counter("event");
  const auto waiter = client.open_event("event");
  recorder.record(host);
  recorder.abandon("bad\n\x1b[2Jinput");
  EXPECT_THAT([&] { waiter.synchronize(Ticket{2}, kLongTimeout); },
              testing::ThrowsMessage<PeerLost>(testing::AllOf(
                  testing::HasSubstr("failed with bad"), testing::Not(testing::ContainsRegex("[\n\x1b]")))));
  EXPECT_TRUE(waiter.query(Ticket{1}));
}

TEST_F(AbandonTest, AChannelsConsumersGetItAfterWhatWasPublished) {
  const auto channel = client.create_channel("channel", 8, host);
  const auto consumer = channel.consumer();
  auto producer = channel.producer();
  TestStream stream(std::nullopt);
  send(stream, producer, 1);
  producer.abandon("a full disk");
  EXPECT_EQ(receive(stream, consumer), 1);
  EXPECT_THAT([&] { return receive(stream, consumer); }, fails_with<PeerLost>("failed with a full disk"));
}

}  // namespace
}  // namespace cuev::test
