#include <cuev/trace.hpp>
#include <thread>

#include "client/channel/channel_wording.hpp"
#include "client/channel/end_lock.hpp"
#include "client/channel/owned_event.hpp"
#include "client/channel/self_block.hpp"
#include "client/event/core/event_errors.hpp"
#include "tests/unit/client/open_counter.hpp"

namespace cuev::test {
namespace {

using ChannelWordingTest = OpenCounterTest;

TEST_F(ChannelWordingTest, WaitsAreForMessagesAndSlotsUnlessALibraryHasItsOwnWords) {
  const auto wording = std::make_shared<detail::ChannelWording>("a#b", event->object());
  const detail::OwnedEvent ready(open_counter(wording));
  const detail::OwnedEvent done(open_counter(std::make_shared<detail::ChannelWording>("a#b", 0)));
  EXPECT_EQ(explain_wait(*ready, {3}), R"(message 3 of channel "a#b", which is not published)");
  EXPECT_EQ(explain_wait(*ready, {2, proto::Subject::consumers}), R"(channel "a#b" to have 2 consumer(s))");
  EXPECT_EQ(explain_wait(*done, {3}), R"(a slot of channel "a#b", which a consumer holds)");

  EXPECT_TRUE(wording->set_description("trainer", "batch\n3"));
  EXPECT_FALSE(wording->set_description("trainer", "batch\n3"));
  EXPECT_EQ(explain_wait(*ready, {3}), "batch\\n3");
}

TEST(EndLockTest, TraceCallbacksRunAfterTheUnlock) {
  detail::EndLock lock;
  std::optional<bool> was_free;
  const auto subscription =
      on_trace([&](const TraceEntry& /*entry*/) { was_free = lock.take(false).owns_lock(); });
  {
    const auto held = lock.take(true);
    detail::emit({.action = TraceAction::record, .event = 1, .name = {}, .stream = {}, .ticket = {}});
  }
  EXPECT_EQ(was_free, true);
}

TEST(SelfBlockTest, AnEndIsAPipelineOnceAnotherThreadHasUsedItsSlot) {
  detail::SelfBlock end;
  end.note_taken();
  end.note_use();
  EXPECT_FALSE(end.is_pipeline());
  std::thread([&] { end.note_use(); }).join();
  EXPECT_TRUE(end.is_pipeline());
}

}  // namespace
}  // namespace cuev::test
