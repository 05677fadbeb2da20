#include "tests/harness/fixtures.hpp"

#include "support/format.hpp"

namespace cuev::test {
namespace {

using testing::ElementsAre;

struct Log {
  std::vector<std::string> lines;
  std::vector<TraceEntry> entries;
  Subscription subscription = on_trace([this](const TraceEntry& entry) {
    constexpr std::array actions{"create", "destroy", "record", "wait", "synchronize"};
    std::string line = actions.at(static_cast<std::size_t>(entry.action));
    if (!entry.name.empty()) line += support::format(" {}", entry.name);
    if (entry.ticket) line += support::format(" {}", entry.ticket->value());
    lines.push_back(line);
    entries.push_back(entry);
  });
};

class TraceTest : public ModeTest {};
CUEV_IN_EVERY_MODE(TraceTest);

TEST_P(TraceTest, SubscriberSeesASharedEventsWholeLife) {
  in_process([&] {
    const auto stream = make_stream();
    const Log log;
    {
      auto event = create("ready");
      stream.block(event, stream.record(event));
      event.synchronize(kLongTimeout);
      event.wait_next(Ticket{0});
      EXPECT_THROW(event.synchronize(Ticket{2}, 0s), TimeoutError);
      event.close();
    }
    EXPECT_THAT(log.lines, ElementsAre("create ready", "record ready 1",
                                       on_gpu() ? "wait ready 1" : "synchronize ready 1",
                                       "synchronize ready 1", "synchronize ready 1", "destroy ready"));
    EXPECT_EQ(log.entries.at(1).stream.has_value(), on_gpu());
    EXPECT_EQ(log.entries.front().event, log.entries.back().event);
  });
}

TEST_F(CudaLocalTest, SubscriberSeesALocalEventsWholeLife) {
  in_process([] {
    const TestStream stream(0);
    const Log log;
    std::optional<Event> event(std::in_place);
    event->block(stream.get());
    event->record(stream.get());
    event->record_once(stream.get());
    event->block(stream.get());
    event->synchronize();
    const std::uint64_t id = event->id();
    CUevent raw = *event;
    event.reset();
    EXPECT_THAT(log.lines, ElementsAre("create", "record", "wait", "synchronize", "destroy"));
    for (const TraceEntry& entry : log.entries) EXPECT_TRUE(entry.event == id && entry.handle == raw);
    EXPECT_EQ(log.entries.at(2).stream->get(), stream.get());
  });
}

using TraceSubscriptionTest = DaemonTest;

TEST_F(TraceSubscriptionTest, EachSubscriberHearsUntilItIsCancelled) {
  const auto event = client.create_counter("ready");
  Log first;
  const Log second;
  event.record(host);
  first.subscription.cancel();
  event.record(host);
  EXPECT_THAT(first.lines, ElementsAre("record ready 1"));
  EXPECT_THAT(second.lines, ElementsAre("record ready 1", "record ready 2"));
  EXPECT_THROW(std::ignore = on_trace({}), InvalidArgument);
}

TEST_F(TraceSubscriptionTest, CallbackMayUseEventsAndThrow) {
  const auto event = client.create_counter("ready");
  const auto echo = client.create_counter("echo");
  const auto subscription = on_trace([&](const TraceEntry& /*entry*/) {
    echo.record(host);
    throw 1;
  });
  testing::internal::CaptureStderr();
  EXPECT_EQ(event.record(host), Ticket{1});
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "cuev: an on_trace callback threw\n");
  EXPECT_EQ(echo.completed(), Ticket{1});
}

}  // namespace
}  // namespace cuev::test
