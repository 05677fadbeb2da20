#include "daemon/registry/registry.hpp"

#include <cuev/errors.hpp>
#include <set>

#include "daemon/registry/name_lookup.hpp"
#include "daemon/registry/snapshot_builder.hpp"
#include "tests/harness/processes.hpp"

namespace cuev::daemon {
namespace {

using namespace std::chrono_literals;
using proto::EventState;
using proto::Health;

constexpr ClientId kRecorder = 1;
constexpr ClientId kWaiter = 2;

// All zero if nothing was opened.
struct TestOpening {
  explicit TestOpening(const std::optional<Response>& response) {
    if (!response) return;
    const auto& opened = std::get<proto::Opened>(response->reply.answer);
    id = response->reply.id;
    object = opened.object.id;
    if (const auto* details = std::get_if<proto::EventDetails>(&opened.details)) event = *details;
  }

  std::uint64_t id = 0;
  std::uint64_t object = 0;
  proto::EventDetails event;
};

class RegistryTest : public testing::Test {
 protected:
  RegistryTest() {
    registry.add_client(kRecorder, {100, "recorder"});
    registry.add_client(kWaiter, {200, "waiter"});
  }

  TestOpening create(ClientId client, const std::string& name) {
    return TestOpening(
        registry.create({client, ++last_id}, {.name = name, .kind = proto::Kind::counter}, nullptr));
  }
  TestOpening open(ClientId client, const std::string& name) {
    return TestOpening(registry.open({client, ++last_id}, proto::OpenByName{name}));
  }
  EventState state(const TestOpening& opening) {
    return {table.table(), {opening.event.slot, opening.object, opening.event.base}};
  }
  std::uint64_t word(const TestOpening& opening) { return table.table().completed(opening.event.slot).word; }

  // What `record` does on a stream, short of the GPU's write.
  void issue(const TestOpening& opening, std::uint64_t ticket) {
    ASSERT_TRUE(state(opening).try_own(opening.event.holder));
    state(opening).join(table.table().holder(opening.event.holder));
    table.table().holder(opening.event.holder).last_ticket = ticket;
    state(opening).issue(ticket);
    state(opening).disown();
  }

  TableAllocator table{3, 8};
  std::set<ClientId> still_writing;
  std::set<ClientId> dead;
  Registry registry{table,
                    {.process = [this](ClientId client) { return !dead.contains(client); },
                     .family = [this](ClientId client) { return still_writing.contains(client); }}};
  std::uint64_t last_id = 0;
  Clock::time_point now = Clock::now();
};

TEST_F(RegistryTest, SlotsAreReusedOldestFirstAndTheirWordNeverGoesBack) {
  const auto first = create(kRecorder, "a");
  const auto second = create(kRecorder, "b");
  state(second).complete(7);
  registry.close(kRecorder, second.id, false);
  registry.close(kRecorder, first.id, false);
  EXPECT_THAT(create(kRecorder, "never used").event.slot,
              testing::Not(testing::AnyOf(first.event.slot, second.event.slot)));
  const auto reused = create(kRecorder, "c");
  EXPECT_EQ(reused.event.slot, second.event.slot);
  EXPECT_EQ(word(reused), 7);
  EXPECT_EQ(state(reused).observe().completed, 0);
}

TEST(SnapshotTest, IsCopiedInStepsAndHasEachLastingEventOnce) {
  TableAllocator table{4096, 8};
  Registry registry{table,
                    {.process = [](ClientId) { return true; }, .family = [](ClientId) { return false; }}};
  registry.add_client(kRecorder, {100, "recorder"});
  std::uint64_t id = 0;
  const auto create = [&](const std::string& name) {
    return registry.create({kRecorder, ++id}, {.name = name, .kind = proto::Kind::counter}, nullptr).reply;
  };
  for (int made = 0; made < 3000; ++made) create("lasting " + std::to_string(made));
  SnapshotBuilder builder;
  int steps = 1;
  for (; !builder.copy_some(registry.state()); ++steps)
    registry.close(kRecorder, create("passing").id, false);
  EXPECT_GT(steps, 10);
  const proto::Snapshot snapshot = std::move(builder).finish(0);
  std::set<std::string> names;
  for (const auto& object : snapshot.objects) names.insert(object.name);
  EXPECT_EQ(names.size(), 3000);
  EXPECT_EQ(snapshot.objects.size(), 3000);
}

TEST_F(RegistryTest, DyingInsideRecordBreaksTheEvent) {
  const auto opening = create(kRecorder, "event");
  const auto waiter = open(kWaiter, "event");
  ASSERT_TRUE(state(opening).try_own(opening.event.holder));
  registry.remove_client(kRecorder);
  EXPECT_EQ(state(waiter).observe().health, Health::broken);
  EXPECT_EQ(state(waiter).culprit().program, "recorder");
}

TEST_F(RegistryTest, DyingWhileOnlyAnotherRecordersTicketIsPendingBreaksNothing) {
  const auto dying = create(kRecorder, "event");
  const auto other = open(kWaiter, "event");
  issue(dying, 1);
  state(dying).complete(1);
  issue(other, 2);
  registry.remove_client(kRecorder);
  EXPECT_EQ(state(other).observe().health, Health::open);
}

TEST_F(RegistryTest, LateWriteNeitherCompletesATicketNorStrandsAStream) {
  const auto opening = create(kRecorder, "event");
  const auto waiter = open(kWaiter, "event");
  issue(opening, 1);
  state(opening).complete(1);
  issue(opening, 2);
  registry.remove_client(kRecorder);
  EXPECT_EQ(word(waiter), EventState::kReleaseTicket);

  state(opening).complete(2);
  EXPECT_EQ(state(waiter).observe().completed, 1);
  registry.tick(now);
  EXPECT_EQ(word(waiter), EventState::kReleaseTicket);
  EXPECT_EQ(state(waiter).observe().completed, 1);
}

TEST_F(RegistryTest, BrokenSlotIsNotReusedWhileALateWriteCanCome) {
  const auto opening = create(kRecorder, "event");
  issue(opening, 1);
  still_writing = {kRecorder};
  registry.remove_client(kRecorder);
  create(kWaiter, "event");
  create(kWaiter, "third");
  registry.tick(now);
  registry.tick(now += 1h);
  EXPECT_THROW(create(kWaiter, "fourth"), LimitExceeded);

  still_writing.clear();
  registry.tick(now);
  EXPECT_THROW(create(kWaiter, "fourth"), LimitExceeded);
  registry.tick(now + Quarantine::kTeardownGrace);
  const auto reused = create(kWaiter, "fourth");
  EXPECT_EQ(reused.event.slot, opening.event.slot);
  EXPECT_EQ(state(reused).observe().completed, 0);
  EXPECT_EQ(state(reused).observe().health, Health::open);
}

TEST_F(RegistryTest, NextHolderOfADeadOwnersEntryDoesNotProlongTheQuarantine) {
  const auto opening = create(kRecorder, "event");
  const std::uint64_t token = registry.share(kRecorder, opening.id, now);
  ASSERT_TRUE(state(opening).try_own(opening.event.holder));
  registry.remove_client(kRecorder);
  still_writing = {kWaiter};
  const auto next = registry.open(
      {kWaiter, 9}, proto::OpenById{.table = table.id(), .object = opening.object, .token = token});
  ASSERT_EQ(TestOpening(next).event.holder, opening.event.holder);
  registry.close(kWaiter, 9, false);
  registry.tick(now);
  registry.tick(now + Quarantine::kTeardownGrace);
  EXPECT_EQ(registry.object_count(), 0);
}

TEST_F(RegistryTest, WriteFromASlotsEarlierLifeCompletesNothing) {
  const auto opening = create(kRecorder, "event");
  table.table().completed(opening.event.slot).word = opening.event.base - EventState::kReleaseTicket + 2;
  EXPECT_EQ(state(opening).observe().completed, 0);
  EXPECT_EQ(state(opening).observe().health, Health::broken);
}

TEST_F(RegistryTest, NameIsFreeBeforeTheNewsOfItsHoldersEndArrives) {
  const auto closed = create(kRecorder, "closed");
  const auto died = create(kRecorder, "died");
  table.table().holder(closed.event.holder).leaving = 1;
  EXPECT_EQ(open(kWaiter, "closed").object, 0);
  dead = {kRecorder};
  const auto fresh = create(kWaiter, "died");
  EXPECT_NE(fresh.object, died.object);
  registry.remove_client(kRecorder);
  EXPECT_EQ(open(kWaiter, "died").object, fresh.object);
}

TEST_F(RegistryTest, UnopenedTokenExpires) {
  const auto opening = create(kRecorder, "event");
  registry.share(kRecorder, opening.id, now);
  registry.remove_client(kRecorder);
  registry.tick(now + 10min - 1s);
  EXPECT_EQ(registry.object_count(), 1);
  registry.tick(now + 10min);
  EXPECT_EQ(registry.object_count(), 0);
}

TEST_F(RegistryTest, LimitsOnOpeningsAndTokensChangeNothing) {
  const auto opening = create(kRecorder, "event");
  for (std::uint32_t i = 1; i < table.table().layout().holders; ++i) open(kWaiter, "event");
  EXPECT_THROW(open(kWaiter, "event"), LimitExceeded);
  EXPECT_THROW(create(kWaiter, "other"), LimitExceeded);
  for (std::size_t i = 0; i < TokenStore::kMaxTokens; ++i) registry.share(kRecorder, opening.id, now);
  EXPECT_THROW(registry.share(kRecorder, opening.id, now), LimitExceeded);

  registry.remove_client(kWaiter);
  registry.remove_client(kRecorder);
  registry.tick(now + TokenStore::kLifetime);
  EXPECT_EQ(registry.object_count(), 0);
}

TEST_F(RegistryTest, AClientThatKeepsNoCursorCannotJoinAChannelThatHasThem) {
  const TestOpening buffer(
      registry.create({kRecorder, ++last_id}, {.kind = proto::Kind::buffer}, allocate_host_buffer(1 << 16)));
  const proto::CreateChannel wanted{.shape = {1, 8},
                                    .table = table.id(),
                                    .ready = create(kRecorder, "ready").object,
                                    .buffer = buffer.object,
                                    .has_cursors = true};
  const TestOpening channel(
      registry.create_channel({kRecorder, ++last_id}, wanted, allocate_host_buffer(1 << 16)));
  proto::JoinAsProducer join{{table.id(), channel.object}};
  EXPECT_THAT(
      [&] {
        return registry.join_as_producer({kWaiter, 1}, join);
      },
      test::fails_with<InvalidArgument>("another release"));
  join.has_cursors = true;
  EXPECT_NO_THROW(registry.join_as_producer({kWaiter, 1}, join));
}

TEST_F(RegistryTest, SimilarNamesAreAFieldAndForEarlierReleasesFollowASemicolon) {
  create(kRecorder, "ready");
  create(kRecorder, "unlike");
  const proto::NameNotFound error = name_not_found(registry.state(), "raedy", proto::Kind::counter);
  EXPECT_THAT(error.hints().similar_names, testing::ElementsAre("ready"));
  EXPECT_STREQ(error.what(), R"(nothing has that name; did you mean "ready"?)");
}

}  // namespace
}  // namespace cuev::daemon
