#include "support/grow_only_list.hpp"

#include <gmock/gmock.h>

#include <latch>
#include <thread>
#include <vector>

namespace cuev::test {
namespace {

TEST(GrowOnlyListTest, GivesTheNewestFirst) {
  support::GrowOnlyList<int> list;
  for (const int value : {1, 2, 3}) list.add(value);
  std::vector<int> seen;
  for (const int value : list) seen.push_back(value);
  EXPECT_THAT(seen, testing::ElementsAre(3, 2, 1));
  EXPECT_EQ(*list.find([](int value) { return value % 2 == 1; }), 3);
  EXPECT_EQ(list.find([](int value) { return value > 3; }), nullptr);
}

TEST(GrowOnlyListTest, ThreadsThatRaceToAddGetOneValueAndTheOtherIsDestroyed) {
  const auto counted = std::make_shared<int>();
  {
    support::GrowOnlyList<std::shared_ptr<int>> list;
    std::latch both_making(2);
    const auto get = [&] {
      return &list.find_or_add([](const auto& /*value*/) { return true; },
                               [&] {
                                 both_making.arrive_and_wait();
                                 return std::shared_ptr(counted);
                               });
    };
    const std::shared_ptr<int>* theirs = nullptr;
    std::thread other([&] { theirs = get(); });
    const auto* ours = get();
    other.join();
    EXPECT_EQ(ours, theirs);
    EXPECT_EQ(counted.use_count(), 2);
  }
  EXPECT_EQ(counted.use_count(), 1);
}

}  // namespace
}  // namespace cuev::test
