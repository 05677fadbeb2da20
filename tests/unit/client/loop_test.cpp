#include "client/loop/condition.hpp"
#include "client/loop/poller.hpp"
#include "tests/unit/client/open_counter.hpp"

namespace cuev::test {
namespace {

// No change of its event announces it, so the poller must keep asking.
class FlagCondition : public detail::Condition {
 public:
  explicit FlagCondition(detail::EventCore& event) : event_(event.shared_from_this()) {}

  std::optional<detail::WaitDependency> dependency(bool /*may_wait*/) override {
    return is_set ? std::nullopt : std::optional(detail::WaitDependency{event_, {1}});
  }
  [[nodiscard]] detail::EventCore& home() const override { return *event_; }

  std::atomic<bool> is_set{false};

 private:
  std::shared_ptr<detail::EventCore> event_;
};

class PollerTest : public OpenCounterTest {
 protected:
  std::shared_ptr<void> raise_when_set(const Signal& signal) {
    return detail::Poller::of(*event).watch(
        flag, [signal] { signal.raise(); }, detail::Poller::Logging::by_the_caller);
  }

  std::shared_ptr<FlagCondition> flag = std::make_shared<FlagCondition>(*event);
};

TEST_F(PollerTest, AConditionThatIsReadyIsAnsweredAtOnce) {
  const Signal called;
  flag->is_set = true;
  EXPECT_EQ(raise_when_set(called), nullptr);
  EXPECT_TRUE(called.raised());
}

TEST_F(PollerTest, FindsAChangeThatNothingAnnouncesButNotForADroppedWatch) {
  const Signal dropped;
  const Signal kept;
  raise_when_set(dropped).reset();
  const auto watch = raise_when_set(kept);
  EXPECT_FALSE(kept.raised());
  flag->is_set = true;
  kept.await();
  EXPECT_FALSE(dropped.raised());
}

}  // namespace
}  // namespace cuev::test
