// The registry's parts, each called directly.
#include "daemon/registry/registry_state.hpp"

#include <nlohmann/json.hpp>

#include "daemon/registry/registry_records.hpp"
#include "tests/harness/processes.hpp"

namespace cuev::daemon {
namespace {

class RegistryStateTest : public testing::Test {
 protected:
  RegistryStateTest() { state.clients.add(1, {100, "program"}); }

  Object& add_counter(const std::string& name) {
    return state.objects.add(proto::Kind::counter, name, nullptr);
  }

  Opening& open(Object& event) {
    const std::uint32_t holder = table.take_holder_entry(1, state.clients.at(1).client_entry, event.ref);
    return state.clients.add_opening({&event, 1, ++last_id, holder});
  }

  Object& add_channel(Object& buffer) {
    const ChannelParts parts{{1, 8}, &add_counter("ready"), &buffer, true};
    state.channels.check_parts(parts);
    Object& channel = state.objects.add(proto::Kind::channel, std::nullopt, allocate_host_buffer(8));
    state.channels.attach_parts(channel, parts);
    return channel;
  }

  Object& add_buffer() {
    return state.objects.add(proto::Kind::buffer, "buffer", allocate_host_buffer(1 << 16));
  }

  TableAllocator table{8, 2};
  RegistryState state{table,
                      {.process = [](ClientId) { return true; }, .family = [](ClientId) { return false; }}};
  std::uint64_t last_id = 0;
  Clock::time_point now = Clock::now();
};

TEST_F(RegistryStateTest, ATokenIsGoodOnceAndOnlyForItsObject) {
  Object& event = add_counter("event");
  const std::uint64_t token = state.tokens.issue(event, now);
  EXPECT_FALSE(state.tokens.redeem(token, add_counter("other")));
  EXPECT_TRUE(state.tokens.redeem(token, event));
  EXPECT_FALSE(state.tokens.redeem(token, event));
  state.tokens.put_back(token, event, now);
  EXPECT_TRUE(state.tokens.redeem(token, event));
  EXPECT_EQ(event.users, 0);
}

TEST_F(RegistryStateTest, QuarantineTakesTheNameAtOnceAndKeepsTheObjectForTheGrace) {
  Object& event = add_counter("event");
  const std::uint64_t id = event.id();
  state.objects.state_of(event).break_for_good({});
  state.quarantine.add(event, {}, "broke it");
  state.objects.free_if_unused(event);
  state.quarantine.tick(now);
  EXPECT_FALSE(state.objects.names().contains("event"));
  EXPECT_EQ(state.objects.find_in_table(table.id(), id), nullptr);
  EXPECT_NE(state.objects.find(id), nullptr);
  state.quarantine.tick(now + Quarantine::kTeardownGrace);
  EXPECT_EQ(state.objects.find(id), nullptr);
}

TEST_F(RegistryStateTest, AConsumersIndexIsFreeAgainOnceItHasLeft) {
  Object& channel = add_channel(add_buffer());
  Object& done = add_counter("done");
  state.channels.attach_done_event(channel, state.channels.free_consumer_index(channel), done);
  const Opening& consumer = open(done);
  state.channels.add_consumer(channel, consumer);
  EXPECT_EQ(state.channels.free_consumer_index(channel), 1);
  EXPECT_EQ(state.channels.live_consumers(channel), 1);
  state.channels.leave(consumer, Leaving::closed);
  EXPECT_EQ(state.channels.free_consumer_index(channel), 0);
  EXPECT_EQ(state.channels.live_consumers(channel), 0);
}

TEST_F(RegistryStateTest, ABufferBacksNoOtherChannelWhileItsProducerLivesOrAfterItDies) {
  Object& buffer = add_buffer();
  Object& channel = add_channel(buffer);
  Opening& producer = open(*channel.parts->ready);
  state.channels.add_producer(channel, producer);
  const ChannelParts next{{1, 8}, &add_counter("next"), &buffer, true};
  EXPECT_THROW(state.channels.check_parts(next), AlreadyExists);
  state.channels.leave(producer, Leaving::gone);
  EXPECT_THAT([&] { state.channels.check_parts(next); },
              test::fails_with<InvalidArgument>("may still write"));
}

// Standbys of other releases read these very keys.
TEST_F(RegistryStateTest, JournalRecordsAreFixed) {
  Object& event = add_counter("event");
  open(event);
  state.tokens.issue(event, now);
  state.objects.lost_names().add("weights");
  nlohmann::json saved = save_registry(state);
  saved.at("objects").at("1").at("ref").at("base") = 0;
  EXPECT_EQ(saved, nlohmann::json::parse(R"({
      "last_id": 2, "tokens": {"2": 1}, "lost_names": {"0": ["weights"]},
      "clients": {"1": {"nameplate": 0, "who": {"pid": 100, "program": "program"}}},
      "objects": {"1": {
          "ref": {"slot": 0, "generation": 1, "base": 0}, "name": "event", "kind": 2, "users": 1, "named": true,
          "ending": 0, "keep": false, "has_fd": false, "backing": null, "parts": null, "ring": null,
          "late_writers": null, "departure": null,
          "holds": [[1, 1, 0, 0, [true, false, false, false, false, false]]]}}})"));
  EXPECT_THAT(kept_names(saved), testing::ElementsAre("weights"));
  saved.erase("lost_names");  // as earlier releases save it
  EXPECT_THAT(kept_names(saved), testing::IsEmpty());
}

TEST_F(RegistryStateTest, ASuccessorRestoresWhatWasSaved) {
  Object& channel = add_channel(add_buffer());
  state.channels.add_producer(channel, open(*channel.parts->ready));
  state.tokens.issue(channel, now);
  Object& broken = add_counter("broken");
  state.objects.state_of(broken).break_for_good({});
  state.quarantine.add(broken, {}, "broke it");
  state.quarantine.add_late_writer(broken, 7);
  const nlohmann::json saved = save_registry(state);

  TableAllocator inherited(support::UniqueFd(::dup(table.fd())), table.table().layout(), table.id());
  RegistryState successor(inherited, {});
  restore_registry(successor, saved, [](std::uint64_t /*id*/, const ObjectResources& resources) {
    return allocate_host_buffer(resources.bytes);
  });
  nlohmann::json restored = save_registry(successor);
  EXPECT_GT(restored.at("last_id"), saved.at("last_id"));
  restored.at("last_id") = saved.at("last_id");
  EXPECT_EQ(restored, saved);
}

}  // namespace
}  // namespace cuev::daemon
