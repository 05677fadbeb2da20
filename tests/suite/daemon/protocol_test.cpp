// Clients that misbehave, and releases that differ.
#include <poll.h>

#include <csignal>
#include <random>

#include "proto/socket_path.hpp"
#include "support/format.hpp"
#include "tests/harness/fixtures.hpp"

namespace cuev::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

class ProtocolTest : public DaemonTest {
 protected:
  ProtocolTest() {
    EXPECT_TRUE(raw.greet("{\"v\":7,\"id\":1,\"op\":\"hello\",\"from_the_future\":[1]}\n").has_fd());
  }
  proto::Failure failure() { return raw.receive_as<proto::Failure>(); }
  std::string opened_name() { return raw.receive_as<proto::Opened>().object.name; }

  // An old client and a new one are both served, and a death is still noticed.
  void expect_business_as_usual() {
    const auto event = client.create_counter();
    auto recorder = fork_process([&] {
      event.record(host);
      wait_to_be_killed();
    });
    event.synchronize(kLongTimeout);
    recorder.kill();
    EXPECT_THROW(event.synchronize(Ticket{2}, kLongTimeout), PeerLost);
  }

  RawClient raw{daemon.socket()};
};

TEST_F(ProtocolTest, UnknownRequestIsAnsweredAndTheConnectionGoesOn) {
  raw.send("{\"v\":7,\"op\":\"needs no answer\"}\n{\"v\":7,\"id\":2,\"op\":\"teleport\"}\n");
  const proto::ReceivedReply unknown = raw.receive().value();
  EXPECT_EQ(unknown.id(), 2);
  EXPECT_THAT(unknown.as<proto::Failure>().message, HasSubstr("does not know this request"));
  raw.send(R"({"v":1,"id":3,"op":"create","kind":"counter","name":"a\nb"})"
           "\n");
  EXPECT_EQ(failure().type, "invalid_argument");
}

TEST_F(ProtocolTest, ARequestOrAClientThatNeedsANewerDaemonIsToldToUpgradeIt) {
  const auto names_both =
      AllOf(HasSubstr("needs version 7"), HasSubstr("has 2"), HasSubstr("upgrade the daemon"));
  raw.send(proto::encode(
      proto::Request{.id = 2, .operation = proto::Create{.kind = proto::Kind::counter}, .needs = 7}));
  EXPECT_THAT(failure().message, names_both);
  EXPECT_EQ(daemon.openings(), 0);
  RawClient newer(daemon.socket());
  newer.send(proto::encode(proto::Request{.id = 1, .operation = proto::Hello{}, .needs = 7}));
  EXPECT_THAT(newer.receive_as<proto::Failure>().message, names_both);
}

TEST_F(ProtocolTest, GarbageEndsOnlyThatConnection) {
  raw.send("not json\n");
  EXPECT_EQ(failure().type, "invalid_argument");
  EXPECT_FALSE(raw.receive());
  expect_business_as_usual();
}

TEST_F(ProtocolTest, AClientThatIsHungUpOnLeavesItsEventsToTheLivingDaemon) {
  const Signal cut_off;
  auto holder = fork_process([&] {
    const int socket = ::dup(0);  // the next to be opened
    ::close(socket);
    const auto event = client.create_counter("event");
    ASSERT_EQ(::send(socket, "garbage\n", 8, 0), 8);
    EXPECT_THROW(static_cast<void>(event.share()), Error);
    EXPECT_THROW(event.synchronize(200ms), TimeoutError);
    cut_off.raise();
    event.synchronize(kLongTimeout);
  });
  cut_off.await();
  const auto event = client.open_event("event");
  EXPECT_FALSE(event.query());
  event.record(host);
  holder.expect_success();
}

TEST_F(ProtocolTest, OversizedMessageEndsOnlyThatConnection) {
  raw.send(std::string(proto::kMaxMessageBytes + 1, ' '));
  EXPECT_EQ(failure().type, "limit_exceeded");
  expect_business_as_usual();
}

TEST_F(ProtocolTest, HalfAMessageHoldsUpOnlyItself) {
  raw.send(R"({"v":1,"id":2,"op":"cre)");
  expect_business_as_usual();
  raw.send("ate\",\"kind\":\"counter\",\"name\":\"late\"}\n");
  EXPECT_EQ(opened_name(), "late");
}

TEST_F(ProtocolTest, DeepNestingIsOnlyAnUnknownOrAWrongField) {
  const std::string deep = std::string(30'000, '[') + std::string(30'000, ']');
  raw.send(R"({"v":1,"id":2,"op":"create","kind":"counter","name":"deep","extra":)" + deep + "}\n");
  EXPECT_EQ(opened_name(), "deep");
  raw.send(R"({"v":1,"id":3,"op":"open","name":)" + deep + "}\n");
  EXPECT_THAT(failure().message, HasSubstr("wrong type"));
  expect_business_as_usual();
}

TEST_F(ProtocolTest, AClientThatNeverReadsIsNoLongerHeardAndLosesNoReply) {
  std::uint64_t sent = 0;
  for (pollfd room{raw.fd(), POLLOUT, 0}; ::poll(&room, 1, 300) > 0;) {
    raw.send(proto::encode(proto::Request{++sent, proto::OpenByName{.name = "missing"}}));
    ASSERT_LT(sent, 100'000) << "the daemon keeps replies without end";
  }
  expect_business_as_usual();
  for (std::uint64_t id = 1; id <= sent; ++id) ASSERT_EQ(raw.receive().value().id(), id);
}

TEST_F(ProtocolTest, MadeUpGpusUseUpNothing) {
  for (std::uint64_t id = 2; id < 300; ++id) {
    const std::string gpu = support::format("GPU-00000000-0000-0000-0000-{}", 100'000'000'000 + id);
    raw.send(proto::encode(proto::Request{id, proto::Create{.kind = proto::Kind::ipc, .gpu = gpu}}));
    ASSERT_THAT(failure().type, testing::AnyOf("cuda", "invalid_argument"));
  }
}

TEST_F(ProtocolTest, AScribbledTableSpoilsOnlyTheEventsThatWereInIt) {
  const Daemon small({"--max-events", "8"});
  client = small.connect();
  auto* const start = reinterpret_cast<std::uint64_t*>(&small.table().header());
  const std::span table(start, small.table().layout().bytes() / sizeof *start);
  for (const unsigned seed : {0U, 1U, 2U}) {
    const Signal ready;
    auto victim = fork_process([&] {
      const auto event = client.create_counter("event", {.recorder = true});
      const auto channel = client.create_channel({}, 8, host);
      const auto ends = std::pair(channel.producer(), channel.consumer());
      ready.raise();
      wait_to_be_killed();
    });
    ready.await();
    std::mt19937_64 random(seed);
    for (std::uint64_t& word : table) std::atomic_ref{word}.store(seed == 0 ? UINT64_MAX : random());
    victim.kill();
    expect_business_as_usual();
    await_free_slots(client, 8);
  }
}

TEST_F(ProtocolTest, AClientStoppedInsideRecordHoldsUpOnlyThatEventsRecorders) {
  const auto event = client.create_counter();
  auto recorder = fork_process([&] {
    for (;;) event.record(host);
  });
  wait_until("a stop inside record", [&] {
    recorder.signal(SIGCONT);
    event.wait_next(event.completed(), kLongTimeout);
    recorder.signal(SIGSTOP);
    await_stopped(recorder.pid());
    return daemon.table().issue(0).owner != 0 && event.issued() == event.completed();
  });
  EXPECT_THAT([&] { event.record(host, 50ms); }, fails_with<TimeoutError>("inside record", "stopped"));
  expect_business_as_usual();
  recorder.signal(SIGCONT);
  const Ticket ticket = event.record(host, kLongTimeout);
  EXPECT_GT(event.wait_next(ticket, kLongTimeout), ticket);
}

// Plays a daemon of a later release, which gives these answers in turn.
class NewerDaemonTest : public testing::Test {
 protected:
  Child answer_with(const std::vector<std::string>& answers) {
    const support::UniqueFd listener(::socket(AF_UNIX, SOCK_STREAM, 0));
    const sockaddr_un address = proto::socket_address(socket);
    EXPECT_EQ(::bind(listener.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address), 0);
    EXPECT_EQ(::listen(listener.get(), 1), 0);
    return fork_process([&] {
      const support::UniqueFd peer(::accept(listener.get(), nullptr, nullptr));
      const auto table = support::create_sealed_memory("table", 2 * proto::Layout{1, 1, 1}.bytes());
      for (const std::string& answer : answers) {
        for (char byte = 0; byte != '\n';) ASSERT_EQ(::read(peer.get(), &byte, 1), 1);
        proto::send_some(peer.get(), answer + '\n', &answer == answers.data() ? table.get() : -1);
      }
      wait_to_be_killed();
    });
  }

  TempFolder folder;
  std::string socket = folder / "socket";
};

TEST_F(NewerDaemonTest, WorksAsFarAsItsAnswersCanBeUnderstood) {
  const auto daemon = answer_with(
      {R"({"v":7,"id":1,"has_fd":true,"table":5,"client":1,"events":1,"seats":1,"clients":1,"new_region":9})",
       R"({"v":7,"id":2,"object":1,"kind":"counter","name":"known","colour":"red"})",
       R"({"v":7,"id":3,"object":2,"kind":"semaphore"})"});
  const auto client = Client::connect({.socket = socket});
  const auto known = client.create_counter("known");
  EXPECT_EQ(known.record(host), Ticket{1});
  EXPECT_THAT([&] { return client.open_event("new"); },
              fails_with<InvalidArgument>("does not know", "upgrade"));
}

TEST_F(NewerDaemonTest, ThatNeedsANewerClientSaysSo) {
  const auto daemon = answer_with({R"({"v":7,"needs":7,"id":1,"has_fd":true})"});
  EXPECT_THAT([&] { return Client::connect({.socket = socket}); },
              fails_with<InvalidArgument>("needs version 7", "upgrade the client"));
}

using SimulatedOlderDaemonTest = NewerDaemonTest;

TEST_F(SimulatedOlderDaemonTest, RefusesOnlyTheStreamWaitsThatItCannotProtect) {
  const auto daemon =
      answer_with({R"({"v":1,"id":1,"has_fd":true,"table":5,"client":1,"events":1,"seats":1,"clients":1})",
                   R"({"v":1,"id":2,"object":1,"kind":"counter","name":"event"})"});
  in_process([&] {
    const auto event = Client::connect({.socket = socket}).create_counter("event");
    const Signal gate;
    TestStream stream(0);
    stream.hold_until(gate);
    const Ticket ticket = stream.record(event);
    EXPECT_THAT([&] { stream.block(event, ticket); }, fails_with<InvalidArgument>("too old", "upgrade it"));
    gate.raise();
    event.synchronize(ticket, kLongTimeout);
    stream.block(event, ticket);
    stream.finish();
  });
}

}  // namespace
}  // namespace cuev::test
