#include <cuev/exit.hpp>
#include <future>

#include "client/process/deferred_deleter.hpp"
#include "client/process/exit_gate.hpp"
#include "client/process/fork.hpp"
#include "client/process/program_name.hpp"
#include "tests/harness/processes.hpp"

namespace cuev::test {
namespace {

TEST(ForkGenerationTest, OnlyAChildFindsItInherited) {
  const detail::ForkGeneration parents;
  in_process([&] {
    const detail::ForkGeneration own;
    EXPECT_TRUE(parents.is_inherited());
    EXPECT_FALSE(own.is_inherited());
    in_process([&] { EXPECT_TRUE(own.is_inherited()); });
  });
  EXPECT_FALSE(parents.is_inherited());
}

TEST(PerProcessTest, AChildGetsAFreshValueAndItsParentsStaysAsItWas) {
  struct Count {
    int value = 0;
  };
  Count& parents = detail::PerProcess<Count>::get();
  parents.value = 1;
  in_process([&] {
    EXPECT_EQ(detail::PerProcess<Count>::get().value, 0);
    EXPECT_EQ(parents.value, 1);
  });
  EXPECT_EQ(&detail::PerProcess<Count>::get(), &parents);
}

std::shared_ptr<void> on_destruction(std::function<void()> action) {
  return {new int, [action = std::move(action)](const int* unused) {
            delete unused;
            action();
          }};
}

TEST(DeferredDeleterTest, AStuckContextHoldsUpOnlyItsOwnQueue) {
  auto& deleter = make_leaked<detail::DeferredDeleter>();
  const Signal unstuck;
  const Signal behind;
  const Signal beside;
  deleter.dispose(on_destruction([=] { unstuck.await(); }), 1);
  deleter.dispose(on_destruction([=] { behind.raise(); }), 1);
  deleter.dispose(on_destruction([=] { beside.raise(); }), 2);
  beside.await();
  EXPECT_FALSE(behind.raised());
  unstuck.raise();
  behind.await();
}

TEST(DeferredDeleterTest, DestroysNothingOnceStopped) {
  auto& deleter = make_leaked<detail::DeferredDeleter>();
  deleter.stop(support::Deadline(kLongTimeout));
  auto garbage = std::make_shared<int>();
  const std::weak_ptr watched = garbage;
  deleter.dispose(std::move(garbage), 1);
  deleter.stop(support::Deadline(kLongTimeout));  // it would wait for a thread that had started
  EXPECT_FALSE(watched.expired());
}

TEST(ExitTest, PreparingBeforeAnyUseStopsNothing) {
  in_process([] {
    prepare_for_exit();
    const Signal destroyed;
    detail::DeferredDeleter::get().dispose(on_destruction([=] { destroyed.raise(); }), 1);
    destroyed.await();
  });
}

TEST(ExitGateTest, CountsAThreadFromBeforeItsLookUntilItHasEntered) {
  detail::ExitGate gate;
  std::atomic<std::uint32_t> passing{0};
  std::vector<std::uint32_t> counts;
  const auto another_thread_passes = [&] {
    bool has_passed = false;
    std::thread([&] {
      has_passed = gate.try_pass(passing, [&] { return counts.emplace_back(passing) != 0; });
    }).join();
    return has_passed;
  };
  EXPECT_TRUE(another_thread_passes());
  gate.close_until(support::Clock::time_point::max());
  EXPECT_FALSE(another_thread_passes());
  EXPECT_EQ(counts, std::vector<std::uint32_t>{1});
  EXPECT_EQ(passing, 0U);
}

TEST(ExitGateTest, HoldsOtherThreadsUntilItsTime) {
  detail::ExitGate gate;
  const auto holds_another = [&] {
    return std::async(std::launch::async, [&] { return gate.holds_this_thread(); }).get();
  };
  EXPECT_FALSE(holds_another());
  gate.close_until(support::Clock::time_point::max());
  EXPECT_TRUE(holds_another());
  EXPECT_FALSE(gate.holds_this_thread());
  gate.close_until(support::Clock::now());
  EXPECT_FALSE(holds_another());
}

TEST(ProgramNameTest, IsTheExecutablesUntilOneIsChosen) {
  in_process([] {
    EXPECT_EQ(detail::program_name(), "cuev-unit-tests");
    detail::set_program_name("first.py");
    detail::set_program_name("train.py");
    EXPECT_EQ(detail::program_name(), "train.py");
  });
}

}  // namespace
}  // namespace cuev::test
