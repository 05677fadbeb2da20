#include "proto/queue.hpp"

#include <gtest/gtest.h>

namespace cuev::proto {
namespace {

class QueueStateTest : public testing::Test {
 protected:
  QueueStateTest() {
    state.header().entries_used = 2;
    state.header().max_items = 1;
    state.entry(1).buffer = 7;
  }

  std::unique_ptr<QueueMemory> memory = std::make_unique<QueueMemory>();
  QueueState state{*memory};
  std::array<Node, 1> nodes{};
  std::uint64_t known_taken = 0;
};

TEST_F(QueueStateTest, AnotherProcessCountsTheItemOfAProducerThatStoppedHalfWay) {
  ASSERT_TRUE(state.try_publish(1, nodes[0], known_taken));
  state.entry(1).published = 0;
  EXPECT_EQ(state.put_count(), 1);
  EXPECT_EQ(state.put_count(), 1);
  EXPECT_EQ(state.entry(1).published, 1);
}

TEST_F(QueueStateTest, AnotherConsumerFreesThePlaceOfOneThatStoppedHalfWay) {
  ASSERT_TRUE(state.try_publish(1, nodes[0], known_taken));
  nodes[0].state = Node::state_of(Node::Stage::claimed, 5);
  EXPECT_TRUE(state.is_full(known_taken));
  EXPECT_FALSE(state.head_of(1, 7, nodes));
  EXPECT_FALSE(state.is_full(known_taken));
}

TEST_F(QueueStateTest, AStaleHeadClaimsNothing) {
  ASSERT_TRUE(state.try_publish(1, nodes[0], known_taken));
  EXPECT_FALSE(state.head_of(1, 6, nodes));
  const QueueHead head = state.head_of(1, 7, nodes).value();
  ASSERT_TRUE(state.try_claim(1, head, 5));
  ASSERT_TRUE(state.try_publish(1, nodes[0], known_taken));
  EXPECT_FALSE(state.try_claim(1, head, 6));
  EXPECT_EQ(state.size(), 1);
}

}  // namespace
}  // namespace cuev::proto
