// The process-local Event, within one process.
#include <latch>
#include <thread>
#include <unordered_set>

#include "tests/harness/allocations.hpp"
#include "tests/harness/fixtures.hpp"

namespace cuev::test {
namespace {

using driver::cuda;
using support::Clock;

static_assert(!std::is_copy_constructible_v<Event> && std::is_nothrow_move_constructible_v<Event>);

TEST(EventTest, UnrecordedEventIsCompleteAndNeedsNoDriver) {
  const Event event({.timing = true, .external = true});
  EXPECT_TRUE(event.query());
  event.synchronize(0s);
  event.block();
  EXPECT_FALSE(event.is_created());
  EXPECT_EQ(event.get(), nullptr);
  EXPECT_EQ(event.context(), nullptr);
  EXPECT_EQ(event.device(), std::nullopt);
  EXPECT_EQ(event.options(), (EventOptions{.timing = true, .external = true}));
  EXPECT_EQ(Event().options(), EventOptions{});
  EXPECT_FALSE(driver::started());
}

TEST(EventTest, TimingCannotGoWithInterprocess) {
  const EventOptions both{.timing = true, .interprocess = true};
  EXPECT_THAT([&] { Event{both}; }, fails_with<InvalidArgument>("time an interprocess event"));
  EXPECT_THROW(EventPool{both}, InvalidArgument);
  EXPECT_THAT([] { return Event().ipc_handle(); }, fails_with<InvalidArgument>("interprocess"));
}

using CudaEventTest = CudaLocalTest;

TEST_F(CudaEventTest, FirstRecordCreatesItInTheStreamsContext) {
  in_process([] {
    const int last = Device::count() - 1;
    const TestStream stream(last);
    CUcontext context = driver::current_context();
    const Event event;
    std::jthread([&] {
      event.record(stream.get());
      event.block(stream.get());
      event.synchronize();
      EXPECT_EQ(driver::current_context(), nullptr);
    }).join();
    EXPECT_TRUE(event.is_created());
    EXPECT_EQ(event.device(), gpu(last));
    EXPECT_EQ(event.context(), context);
    EXPECT_EQ(driver::primary_is_active(0), last == 0);
  });
}

TEST_F(CudaEventTest, WithNoContextTheDefaultStreamIsThatOfTheEventsGpu) {
  in_process([] {
    const int last = Device::count() - 1;
    const Event eager(gpu(last));
    EXPECT_TRUE(eager.is_created());
    EXPECT_TRUE(eager.query());
    eager.record();
    eager.block();
    const Event lazy;
    lazy.record();
    lazy.synchronize(kLongTimeout);
    EXPECT_EQ(lazy.device(), gpu(last));
    EXPECT_EQ(driver::current_context(), nullptr);
    EXPECT_EQ(driver::primary_is_active(0), last == 0);
  });
}

// Returns what the second stream read while the first stream's write was held back.
std::uint64_t read_behind(int reading_gpu, bool block) {
  const Signal gate;
  TestStream writer(0);
  const Event written;
  PinnedAllocator allocator;
  auto* cell = new (allocator.allocate(PinnedReader::kBytes)) std::uint64_t{0};
  TestStream reader(reading_gpu);
  const PinnedReader through_gpu(reader);
  {
    const driver::ContextScope scope(driver::context_of(writer.get()));
    writer.hold_until(gate);
    cuda().stream_write_value(writer.get(), reinterpret_cast<CUdeviceptr>(cell), 42, 0);
  }
  written.record(writer.get());
  if (block) written.block(reader.get());
  const auto& value = through_gpu.read(cell);
  if (block) EXPECT_TRUE(reader.is_held_up());
  if (!block) reader.finish();
  gate.raise();
  reader.finish();
  written.synchronize();
  return value;
}

TEST_F(CudaEventTest, BlockedStreamSeesTheData) {
  in_process([] { EXPECT_EQ(read_behind(0, true), 42); });
}

TEST_F(CudaEventTest, ControlWithoutTheBlockMissesTheData) {
  in_process([] { EXPECT_EQ(read_behind(0, false), 0); });
}

TEST_F(CudaLocalTwoGpuTest, EventBlocksAStreamOfAnotherGpu) {
  in_process([] { EXPECT_EQ(read_behind(1, true), 42); });
}

TEST_F(CudaLocalTwoGpuTest, EventRefusesToRecordOnAnotherGpuAndNamesBoth) {
  in_process([] {
    const Event event(gpu(0));
    const TestStream other(1);
    const auto names_both = fails_with<InvalidArgument>(gpu(0).uuid(), gpu(1).uuid());
    EXPECT_THAT([&] { event.record(other.get()); }, names_both);
    EXPECT_THAT([&] { event.record(); }, names_both);
  });
}

TEST_F(CudaEventTest, EventsOfDifferentContextsDoNotMix) {
  in_process([] {
    const Event start(gpu(), {.timing = true});
    start.record();
    CUcontext own = nullptr;
    cuda().ctx_create(&own, nullptr, 0, 0, 0);
    const auto names_both = fails_with<InvalidArgument>("primary context", testing::PrintToString(own));
    EXPECT_THAT([&] { start.record(); }, names_both);
    EXPECT_THAT([&] { Event(gpu(), {.external = true}).record(); }, names_both);
    const Event end({.timing = true});
    end.record();
    start.block();
    EXPECT_EQ(end.context(), own);
    EXPECT_THAT([&] { return end - start; }, names_both);
    EXPECT_EQ(driver::current_context(), own);
  });
}

TEST_F(CudaEventTest, PendingRecordIsNotCompleteAndTimesOut) {
  for (const bool blocking : {false, true}) {
    in_process([&] {
      const Signal gate;
      TestStream stream(0);
      const Event event({.blocking = blocking});
      stream.hold_until(gate);
      event.record(stream.get());
      EXPECT_FALSE(event.query());
      EXPECT_THROW(event.synchronize(0s), TimeoutError);
      EXPECT_THAT([&] { event.synchronize(20ms); }, fails_with<TimeoutError>("0.02 s", gpu().uuid()));
      gate.raise();
      event.synchronize(kLongTimeout);
      EXPECT_TRUE(event.query());
    });
  }
}

TEST_F(CudaEventTest, WaitEndsThoughTheEventIsAlwaysRecordedAgainInTime) {
  in_process([] {
    TestStream stream(0);
    const Event event;
    const Signal gate;
    stream.hold_until(gate);
    event.record(stream.get());
    std::atomic<bool> returned{false};
    const std::jthread waiter([&] {
      event.synchronize(kLongTimeout);
      returned = true;
    });
    std::optional<Signal> previous(gate);
    for (const support::Deadline deadline(kLongTimeout / 2); !returned && !deadline.passed();) {
      const Signal next;
      stream.hold_until(next);
      event.record(stream.get());
      previous->raise();
      previous.emplace(next);
      std::this_thread::sleep_for(5ms);  // only to keep the queue short
    }
    EXPECT_TRUE(returned);
    previous->raise();
  });
}

TEST_F(CudaEventTest, WaitThatWasGivenUpDoesNotAnswerForALaterRecord) {
  in_process([] {
    const std::array<Signal, 2> gates;
    TestStream stream(0);
    std::optional<Event> event(std::in_place);
    stream.hold_until(gates[0]);
    event->record(stream.get());
    EXPECT_THROW(event->synchronize(50ms), TimeoutError);
    stream.hold_until(gates[1]);
    event->record(stream.get());
    {
      const InterruptScope opens_the_first([&] { gates[0].raise(); });
      EXPECT_THROW(event->synchronize(200ms), TimeoutError);
    }
    event.reset();  // with a wait still going on in the background
    gates[0].raise();
    gates[1].raise();
    stream.finish();
  });
}

TEST_F(CudaEventTest, RecordOnceKeepsTheFirstRecord) {
  in_process([] {
    const Signal gate;
    TestStream stream(0);
    const Event event;
    event.record_once(stream.get());
    stream.finish();
    stream.hold_until(gate);
    event.record_once(stream.get());
    EXPECT_TRUE(event.query());
    event.record(stream.get());
    EXPECT_FALSE(event.query());
    gate.raise();
  });
}

TEST_F(CudaEventTest, RecordThroughTheRawHandleCounts) {
  in_process([] {
    const Signal gate;
    TestStream stream(0);
    const Event event(gpu());
    stream.hold_until(gate);
    cuda().event_record(event, stream.get());
    EXPECT_FALSE(event.query());
    gate.raise();
  });
}

TEST_F(CudaEventTest, ElapsedTimeLiesBetweenTheHostsBounds) {
  in_process([] {
    const Signal gate;
    TestStream stream(0);
    const Event start({.timing = true});
    const Event end({.timing = true});
    const auto before_start = Clock::now();
    start.record(stream.get());
    start.synchronize();
    const auto after_start = Clock::now();
    stream.hold_until(gate);
    end.record(stream.get());
    std::this_thread::sleep_for(500ms);  // the interval to be measured
    const auto before_end = Clock::now();
    gate.raise();
    end.synchronize();
    const auto after_end = Clock::now();
    EXPECT_GT((end - start).count(), Elapsed(before_end - after_start - 1ms).count());
    EXPECT_LT((end - start).count(), Elapsed(after_end - before_start + 1ms).count());
    EXPECT_EQ(start.elapsed_time(end), end - start);
  });
}

TEST_F(CudaEventTest, EachTimingMistakeHasItsOwnError) {
  in_process([] {
    const Signal gate;
    TestStream stream(0);
    const Event start({.timing = true});
    const Event untimed;
    start.record(stream.get());
    untimed.record(stream.get());
    stream.finish();
    EXPECT_THAT([&] { return untimed - start; }, fails_with<TimingDisabled>("off for the end"));
    EXPECT_THAT([&] { return start - Event({.timing = true}); }, fails_with<NotRecorded>("of the start"));
    const Event end(gpu(), {.timing = true});
    EXPECT_THAT([&] { return end - start; }, fails_with<NotRecorded>("of the end"));
    EXPECT_NE(end.get(), nullptr);  // from here on, only the driver knows
    EXPECT_THAT([&] { return end - start; }, fails_with<NotRecorded>("of the end"));
    stream.hold_until(gate);
    end.record(stream.get());
    EXPECT_THAT([&] { return end - start; }, fails_with<NotComplete>("synchronize"));
    gate.raise();
    end.synchronize();
    EXPECT_GT(end - start, 0ms);
  });
}

TEST_F(CudaEventTest, OrderAndHashSurviveCreationAndMoves) {
  in_process([] {
    Event first;
    const Event second;
    const std::size_t hash = std::hash<Event>{}(first);
    second.record();
    first.record();
    CUevent raw = first;
    EXPECT_LT(first, second);
    EXPECT_NE(first, second);

    Event moved(gpu());
    moved = std::move(first);
    EXPECT_EQ(moved.get(), raw);
    EXPECT_EQ(std::hash<Event>{}(moved), hash);
    EXPECT_LT(moved, second);
    // NOLINTBEGIN(bugprone-use-after-move,clang-analyzer-cplusplus.Move): it is as new
    EXPECT_FALSE(first.is_created());
    std::unordered_set<Event> all;
    all.insert(std::move(first));
    // NOLINTEND(bugprone-use-after-move,clang-analyzer-cplusplus.Move)
    all.insert(std::move(moved));
    EXPECT_EQ(all.size(), 2);
  });
}

TEST_F(CudaEventTest, ThreadsThatRaceToRecordOnceShareOneRecord) {
  in_process([] {
    const Signal gate;
    TestStream stream(0);
    stream.hold_until(gate);
    std::atomic<int> records{0};
    const auto subscription = on_trace([&](const TraceEntry& entry) {
      if (entry.action == TraceAction::record) ++records;
    });
    const std::vector<Event> events(200);
    std::latch ready(4);
    const auto race = [&] {
      ready.arrive_and_wait();
      for (const Event& event : events) {
        event.record_once(stream.get());
        EXPECT_FALSE(event.query());
      }
    };
    {
      const std::array threads{std::jthread(race), std::jthread(race), std::jthread(race),
                               std::jthread(race)};
    }
    EXPECT_EQ(records, events.size());
    gate.raise();
  });
}

TEST_F(CudaEventTest, RecordBlockAndQueryAllocateNothing) {
  in_process([] {
    const TestStream stream(0);
    const Event event;
    event.record(stream.get());
    const std::size_t before = allocations_on_this_thread();
    event.record(stream.get());
    event.block(stream.get());
    while (!event.query()) std::this_thread::yield();  // a long `synchronize` would start a thread
    event.synchronize(kLongTimeout);
    EXPECT_EQ(allocations_on_this_thread(), before);
  });
}

TEST_F(CudaEventTest, AnyThreadCanDestroyItWithoutCreatingAContext) {
  in_process([] {
    const int last = Device::count() - 1;
    // The driver has 4,096 places for these, so one that is not really destroyed shows.
    std::vector<Event> events;
    while (events.size() < 4096) events.emplace_back(gpu(last), EventOptions{.interprocess = true});
    EXPECT_THAT([&] { Event(gpu(last), {.interprocess = true}); }, fails_with<LimitExceeded>("counters"));
    std::jthread([&] {
      events.pop_back();
      EXPECT_EQ(driver::current_context(), nullptr);
    }).join();
    EXPECT_TRUE(Event(gpu(last), {.interprocess = true}).is_created());
    EXPECT_EQ(driver::primary_is_active(0), last == 0);
  });
}

// Statics that are made before CUDA starts are destroyed after it has shut down.
TEST_F(CudaEventTest, StaticObjectsOutliveTheDriverQuietly) {
  in_process([] {
    static const Event event;
    static EventPool pool;
    static PooledEvent loan;
    static PinnedAllocator allocator;
    event.record();
    loan = pool.get(gpu());
    pool.get(gpu())->record();
    void* block = allocator.allocate(1);
    allocator.record_stream(block, {});
    allocator.deallocate(block);
  });
}

TEST_F(CudaEventTest, ChildForkedAfterCudaStartedGetsAnErrorAndLeavesTheEventAlone) {
  in_process([] {
    std::optional<Event> event(std::in_place);
    event->record();
    in_process([&] {
      EXPECT_THAT([&] { event->record(); }, fails_with<CudaError>("forked after CUDA started"));
      EXPECT_THAT([&] { return event->query(); }, fails_with<CudaError>("forked after CUDA started"));
      EXPECT_THAT([] { Event().record(); }, fails_with<CudaError>("forked after CUDA started"));
      event.reset();
    });
    event->record();
    event->synchronize(kLongTimeout);
  });
}

}  // namespace
}  // namespace cuev::test
