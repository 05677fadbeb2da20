#include <gtest/gtest.h>

#include "daemon/registry/registry.hpp"

namespace cuev::daemon {
namespace {

class QueueStoreTest : public testing::Test {
 protected:
  QueueStoreTest() { registry.add_client(1, {100, "parent"}); }

  Object& create_queue() {
    const Response response =
        registry.create_queue({1, 1}, {}, allocate_host_buffer(sizeof(proto::QueueMemory)));
    return *registry.state().objects.find(std::get<proto::Opened>(response.reply.answer).object.id);
  }

  TableAllocator table{3, 8};
  Registry registry{table,
                    {.process = [](ClientId) { return true; }, .family = [](ClientId) { return true; }}};
};

TEST_F(QueueStoreTest, ATokenPutsOffALossForAWhileAndIsOneIfNobodyOpensIt) {
  const QueueParts& queue = *create_queue().queue;
  const auto& newcomers = queue.state().header().newcomers;
  const auto now = Clock::now();
  registry.share(1, 1, now);
  registry.tick(now + QueueStore::kTimeToStart / 2);
  EXPECT_EQ(newcomers, proto::kAnyNewcomer | proto::kStartingNewcomer);
  registry.tick(now + QueueStore::kTimeToStart);
  EXPECT_EQ(newcomers, proto::kAnyNewcomer);
  EXPECT_EQ(registry.state().objects.state_of(*queue.items).health(), proto::Health::open);
  registry.tick(now + TokenStore::kLifetime);
  EXPECT_EQ(newcomers, 0);
  EXPECT_EQ(registry.state().objects.state_of(*queue.items).health(), proto::Health::lost);
}

TEST_F(QueueStoreTest, TheEndWaitsAWhileForASharerToStartMoreProducers) {
  const Object& queue = create_queue();
  const auto now = Clock::now();
  const std::uint64_t token = registry.share(1, 1, now);
  registry.open(
      {1, 2},
      proto::OpenById{.kind = proto::Kind::queue, .table = table.id(), .object = queue.id(), .token = token});
  registry.close(1, 2, false);
  registry.tick(now + QueueStore::kTimeToShareMore / 2);
  EXPECT_EQ(queue.queue->state().header().newcomers, proto::kAnyNewcomer);
  registry.tick(now + QueueStore::kTimeToShareMore);
  EXPECT_EQ(queue.queue->state().header().newcomers, 0);
}

TEST_F(QueueStoreTest, AQueueThatGetsOnlyOneOfItsEventsLeavesNothing) {
  for (const std::uint64_t id : {2U, 3U}) registry.create({1, id}, {.kind = proto::Kind::counter}, nullptr);
  EXPECT_THROW(create_queue(), LimitExceeded);
  EXPECT_EQ(registry.object_count(), 2);
}

}  // namespace
}  // namespace cuev::daemon
