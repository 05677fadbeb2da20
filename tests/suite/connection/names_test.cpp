#include <future>

#include "tests/harness/fixtures.hpp"

namespace cuev::test {
namespace {

using NamesTest = DaemonTest;

TEST_F(NamesTest, OpenWaitsForTheNameWhileOtherRequestsGoOn) {
  auto opened = std::async(std::launch::async, [&] { return client.open_event("late", kLongTimeout); });
  EXPECT_THAT([&] { return client.open_event("late", 50ms); },
              fails_with<NotFound>("\"late\"", daemon.socket()));
  client.create_counter("late", {.keep = true}).record(host);
  EXPECT_EQ(opened.get().completed(), Ticket{1});
}

TEST_F(NamesTest, OpenThatTimedOutHoldsNothing) {
  EXPECT_THROW(static_cast<void>(client.open_event("event", 10ms)), NotFound);
  const auto event = client.create_counter("event");
  client.remove("event");  // a round trip after the create
  EXPECT_EQ(daemon.openings(), 1);
}

TEST_F(NamesTest, TakenNameIsRefusedUnlessExistOkAndAlike) {
  const auto event = client.create_counter("name");
  event.record(host);
  EXPECT_THAT([&] { return client.create_counter("name"); },
              fails_with<AlreadyExists>("\"name\"", "exist_ok"));
  EXPECT_EQ(client.create_counter("name", {.exist_ok = true}).completed(), Ticket{1});
  EXPECT_THROW(static_cast<void>(client.create_buffer("name", 1, host, {.exist_ok = true})), AlreadyExists);
  const auto gpu = Device::from_uuid("GPU-00000000-0000-0000-0000-000000000000");
  EXPECT_THROW(static_cast<void>(client.create_event("name", gpu, {.exist_ok = true})), AlreadyExists);
  EXPECT_THAT([&] { return client.open_buffer("name"); }, fails_with<InvalidArgument>("open_event"));
}

TEST_F(NamesTest, NameLivesWhileHeldSoANewRunStartsAtOne) {
  auto first = client.create_counter("name");
  first.record(host);
  auto second = client.open_event("name");
  first.close();
  EXPECT_EQ(client.open_event("name", 0s).completed(), Ticket{1});
  second.close();
  EXPECT_THROW(static_cast<void>(client.open_event("name", 0s)), NotFound);
  EXPECT_EQ(client.create_counter("name").record(host), Ticket{1});
}

TEST_F(NamesTest, KeptNameLivesUntilRemoved) {
  in_process([&] { client.create_counter("kept", {.keep = true}).record(host); });
  const auto event = client.open_event("kept", 0s);
  client.remove("kept");
  EXPECT_THROW(client.remove("kept"), NotFound);
  EXPECT_EQ(event.record(host), Ticket{2});
  EXPECT_EQ(client.create_counter("kept").record(host), Ticket{1});
}

TEST_F(NamesTest, MadeUpNamesDifferAndOpen) {
  const auto first = client.create_counter();
  const auto second = client.create_counter();
  EXPECT_NE(first.name(), second.name());
  second.record(host);
  EXPECT_TRUE(client.open_event(second.name(), 0s).query());
}

TEST_F(NamesTest, BadNamesAreRefusedAndShownAsInertText) {
  using namespace std::string_literals;
  for (const auto& name :
       {""s, std::string(201, 'x'), "a\nb"s, "a\0b"s, "\x1b[2J"s, "\xff"s, "\xc2\x9b"s, "\xc0\x80"s}) {
    const auto refusal = testing::ThrowsMessage<InvalidArgument>(
        testing::AllOf(testing::HasSubstr("not a valid name"), testing::MatchesRegex("[ -~]*")));
    EXPECT_THAT([&] { return client.create_counter(name); }, refusal);
    EXPECT_THAT([&] { return client.open_event(name); }, refusal);
    EXPECT_THAT([&] { client.remove(name); }, refusal);
  }
}

TEST_F(NamesTest, OddNamesWork) {
  for (const std::string& name : {std::string(200, 'x'), {"../a b/\"{}\"\\%s"}, {"事件 🙂"}}) {
    const auto event = client.create_counter(name);
    EXPECT_EQ(client.open_event(name, 0s).name(), name);
  }
}

TEST_F(NamesTest, TokenHoldsTheObjectButNotItsNameUntilFirstOpened) {
  const Shared<std::array<char, 128>> text;
  in_process([&] {
    const auto event = client.create_counter("name");
    event.record(host);
    event.share().text().copy(text->data(), text->size() - 1);
  });
  wait_until("the sender's close", [&] { return daemon.openings() == 0; });
  EXPECT_THROW(static_cast<void>(client.open_event("name", 0s)), NotFound);

  const Token token(text->data());
  auto event = client.open_event(token);
  EXPECT_EQ(event.completed(), Ticket{1});
  EXPECT_EQ(client.open_event(token).name(), "name");
  event.close();
  EXPECT_THROW(static_cast<void>(client.open_event(token)), NotFound);
}

TEST_F(NamesTest, TokenOpensNothingInAnotherDaemon) {
  const Daemon other;
  const auto ours = client.create_counter();
  const auto theirs = other.connect().create_counter();
  EXPECT_THROW(static_cast<void>(client.open_event(theirs.share())), NotFound);
  EXPECT_THROW(static_cast<void>(client.open_event(Token("cuev1:1:x"))), InvalidArgument);
}

TEST_F(NamesTest, MovedFromEventIsClosed) {
  std::vector<SharedEvent> events;
  events.push_back(client.create_counter("event"));
  const SharedEvent moved = std::move(events[0]);
  EXPECT_THROW(events[0].record(host), Closed);
  events.clear();
  EXPECT_EQ(moved.record(host), Ticket{1});
}

// Two descriptors of one table: dropping either must not make the process look dead.
TEST_F(NamesTest, TwoPathsToOneDaemonShareItsNames) {
  std::filesystem::create_symlink(daemon.socket(), daemon.folder() / "alias");
  const auto event = client.create_counter("event", {.recorder = true});
  EXPECT_EQ(Client::connect({.socket = daemon.folder() / "alias"}).open_event("event").record(host),
            Ticket{1});
  EXPECT_THROW(event.synchronize(Ticket{2}, 100ms), TimeoutError);
}

}  // namespace
}  // namespace cuev::test
