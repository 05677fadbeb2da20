#include <future>

#include "driver/api.hpp"
#include "tests/harness/allocations.hpp"
#include "tests/harness/fixtures.hpp"

namespace cuev::test {
namespace {

using driver::cuda;

class WaitingTest : public ModeTest {};
CUEV_IN_EVERY_MODE(WaitingTest);

TEST_P(WaitingTest, NoTicketMeansTheLatestRecordOrElseTheFirst) {
  in_process([&] {
    const auto event = create("event");
    EXPECT_FALSE(event.query());
    EXPECT_TRUE(event.query(Ticket{0}));
    EXPECT_THAT([&] { event.synchronize(1ms); },
                fails_with<TimeoutError>("ticket 1 ", "\"event\"", "nobody"));
    const auto stream = make_stream();
    for (int i = 0; i < 3; ++i) stream.record(event);
    event.synchronize();
    EXPECT_EQ(event.issued(), Ticket{3});
    EXPECT_EQ(event.completed(), Ticket{3});
    EXPECT_TRUE(event.query());
    EXPECT_FALSE(event.query(Ticket{4}));
    EXPECT_EQ(event.wait_next(Ticket{1}), Ticket{3});
    EXPECT_THROW(event.wait_next(Ticket{3}, 0s), TimeoutError);
    EXPECT_THROW(event.wait_next(Ticket{UINT64_MAX}, -1s), TimeoutError);
  });
}

TEST_P(WaitingTest, HostWaitsDoNotLoadTheDriver) {
  const auto event = create("event");
  auto waiter = fork_process([&] {
    event.synchronize(Ticket{1}, std::chrono::hours::max());
    EXPECT_TRUE(event.query());
    EXPECT_THAT(read_file("/proc/self/maps"), testing::Not(testing::HasSubstr("libcuda.so")));
  });
  daemon.await_sleepers(1);
  in_process([&] { make_stream().record(event); });
  waiter.expect_success();
}

TEST_P(WaitingTest, RecordBlockAndQueryAllocateNothing) {
#ifdef __has_feature
#if __has_feature(thread_sanitizer)
  GTEST_SKIP() << "TSan counts no allocations in the child of a process with threads";
#endif
#endif
  in_process([&] {
    const std::size_t at_start = allocations_on_this_thread();
    const auto event = create("event");
    auto recorder = make_stream();
    const auto waiter = make_stream();
    waiter.block(event, recorder.record(event));
    ASSERT_GT(allocations_on_this_thread(), at_start) << "the count must see the library's allocations";

    const Signal gate;
    if (on_gpu()) recorder.hold_until(gate);  // so that every block queues a wait
    const std::size_t before = allocations_on_this_thread();
    for (int i = 0; i < 50; ++i) {
      waiter.block(event, recorder.record(event));
      EXPECT_EQ(event.query(), !on_gpu());
    }
    EXPECT_EQ(allocations_on_this_thread(), before);
    gate.raise();
    waiter.finish();
  });
}

class StreamWaitingTest : public ModeTest {};
CUEV_ON_STREAMS(StreamWaitingTest);

TEST_P(StreamWaitingTest, BlockThatTimesOutQueuesNothing) {
  in_process([&] {
    const auto event = create("event");
    const auto stream = make_stream();
    EXPECT_THROW(event.block(stream.get(), 20ms), TimeoutError);
    EXPECT_FALSE(stream.is_held_up());
  });
}

TEST_P(StreamWaitingTest, PendingRecordIsIssuedButNotComplete) {
  in_process([&] {
    const auto event = create("event");
    const Signal gate;
    auto stream = make_stream();
    stream.hold_until(gate);
    stream.record(event);
    EXPECT_EQ(event.issued(), Ticket{1});
    EXPECT_FALSE(event.query());
    EXPECT_THAT([&] { event.synchronize(20ms); }, fails_with<TimeoutError>("issued 1, completed 0"));
    auto waiter = std::async(std::launch::async, [&] { return event.wait_next(Ticket{0}, kLongTimeout); });
    daemon.await_sleepers(1);
    gate.raise();
    EXPECT_EQ(waiter.get(), Ticket{1});
  });
}

TEST_P(StreamWaitingTest, CapturingStreamIsRefusedAndItsCaptureSurvives) {
  in_process([&] {
    const auto event = create("event");
    const auto stream = make_stream();
    cuda().stream_begin_capture(stream.get(), CU_STREAM_CAPTURE_MODE_GLOBAL);
    EXPECT_THAT([&] { stream.record(event); }, fails_with<InvalidArgument>("capturing", "ipc_handle()"));
    EXPECT_THAT([&] { stream.block(event, Ticket{0}); },
                fails_with<InvalidArgument>("capturing", "ipc_handle()"));
    EXPECT_EQ(make_stream().record(event), Ticket{1});  // a first use, with its set-up, beside the capture
    CUgraph graph = nullptr;
    cuda().stream_end_capture(stream.get(), &graph);
    EXPECT_EQ(stream.record(event), Ticket{2});
  });
}

TEST_P(StreamWaitingTest, NullIsTheCurrentContextsDefaultStream) {
  in_process([&] {
    const auto event = create("event");
    const auto stream = make_stream();
    event.block(nullptr, event.record(nullptr));
    event.block(CU_STREAM_PER_THREAD, event.record(CU_STREAM_PER_THREAD));
    EXPECT_EQ(event.wait_next(Ticket{1}, kLongTimeout), Ticket{2});
  });
}

// The waiter closes while its stream has yet to reach the wait, and new events then take the old one's place.
TEST_P(StreamWaitingTest, QueuedWaitOutlivesItsEvent) {
  Daemon small({"--max-events", "2"});
  client = small.connect();
  in_process([&] {
    const Signal recorder_gate;
    const Signal waiter_gate;
    auto recorder = make_stream();
    auto waiter = make_stream();
    auto event = create("event");
    recorder.hold_until(recorder_gate);
    waiter.hold_until(waiter_gate);
    waiter.block(event, recorder.record(event));
    recorder_gate.raise();
    event.synchronize(kLongTimeout);
    event.close();
    for (int i = 0; i < 4; ++i) EXPECT_FALSE(create("event").query());
    waiter_gate.raise();
    waiter.finish();
    wait_until("the close to finish", [&] { return small.openings() == 0; });
  });
}

TEST_P(StreamWaitingTest, ClosingWithARecordPendingCompletesNoOtherEvent) {
  Daemon small({"--max-events", "3"});
  client = small.connect();
  in_process([&] {
    const Signal gate;
    auto stream = make_stream();
    auto event = create("event");
    stream.hold_until(gate);
    stream.record(event);
    event.close();
    const auto second = create("event");
    const auto third = create("third");
    EXPECT_THROW(create("fourth"), LimitExceeded);
    gate.raise();
    stream.finish();
    wait_until("the close to finish", [&] { return small.openings() == 2; });
    EXPECT_FALSE(second.query() || third.query() || create("fourth").query());
  });
}

using HostWaitingTest = DaemonTest;

TEST_F(HostWaitingTest, CloseEndsAWaitInAnotherThread) {
  auto event = client.create_counter("event");
  auto waiter = std::async(std::launch::async, [&] { event.synchronize(kLongTimeout); });
  daemon.await_sleepers(1);
  event.close();
  EXPECT_THROW(waiter.get(), Closed);
  EXPECT_THROW(event.record(host), Closed);
  EXPECT_THROW(static_cast<void>(event.query()), Closed);
  EXPECT_EQ(event.name(), "event");
  wait_until("the close to finish", [&] { return daemon.openings() == 0; });
}

TEST_F(HostWaitingTest, SpinningWaitCompletesAndTimesOut) {
  const auto event = client.create_counter("event");
  EXPECT_THROW(event.synchronize(Ticket{1}, 5ms, WaitPolicy::spin), TimeoutError);
  auto recorder = fork_process([&] { event.record(host); });
  EXPECT_EQ(event.wait_next(Ticket{0}, kLongTimeout, WaitPolicy::spin), Ticket{1});
  recorder.expect_success();
}

TEST_F(HostWaitingTest, CounterHasNoHandleAndNoDevice) {
  const auto event = client.create_counter("event");
  EXPECT_EQ(event.kind(), EventKind::counter);
  EXPECT_EQ(event.device(), std::nullopt);
  EXPECT_THAT([&] { return event.ipc_handle(); }, fails_with<InvalidArgument>("create_event"));
}

using CudaWaitingTest = CudaTest;

TEST_F(CudaWaitingTest, HostRecordWaitsForAnEarlierStreamRecord) {
  const auto event = client.create_counter("event", {.keep = true});
  const Signal gate;
  auto slow = fork_gated_recorder(event, gate);
  wait_until("the first record", [&] { return event.issued() == Ticket{1}; });
  EXPECT_THROW(event.record(host, 10ms), TimeoutError);
  auto second = std::async(std::launch::async, [&] { return event.record(host, kLongTimeout); });
  daemon.await_sleepers(1);
  EXPECT_EQ(event.completed(), Ticket{0});
  gate.raise();
  EXPECT_EQ(second.get(), Ticket{2});
  slow.expect_success();
}

TEST_F(CudaWaitingTest, IpcEventCannotBeRecordedFromTheHost) {
  const auto event = client.create_event("event");
  EXPECT_EQ(event.kind(), EventKind::ipc);
  EXPECT_EQ(event.device(), Device::ordinal(0));
  EXPECT_THAT([&] { event.record(host); }, fails_with<InvalidArgument>("create_counter"));
}

TEST_F(CudaWaitingTest, RawHandleSeesARecord) {
  const auto event = client.create_event("event");
  const Signal gate;
  auto recorder = fork_gated_recorder(event, gate);
  wait_until("the record", [&] { return event.issued() == Ticket{1}; });
  in_process([&] {
    const TestStream stream(0);
    CUevent raw = nullptr;
    cuda().ipc_open_event_handle(&raw, event.ipc_handle());
    EXPECT_EQ(cuda().event_query.unchecked(raw), CUDA_ERROR_NOT_READY);
    gate.raise();
    cuda().event_synchronize(raw);
  });
  recorder.expect_success();
}

}  // namespace
}  // namespace cuev::test
