// Each scenario returns the data that its consumers saw, and runs again without the wait as a control.
#include <thread>

#include "tests/harness/fixtures.hpp"

namespace cuev::test {
namespace {

enum class Wait { yes, no };
using Values = std::vector<std::uint64_t>;

class OrderingTest : public ModeTest {
 protected:
  // The consumers ask for ticket 1 before the producer exists.
  Values consumers_first(std::size_t count, Wait wait) {
    const auto ready = create("ready");
    const auto memory = create_memory();
    const Shared<std::array<std::uint64_t, 8>> seen;
    const Shared<std::atomic<std::size_t>> queued;
    const Signal gate;

    std::vector<Child> consumers;
    consumers.reserve(count);
    for (std::size_t i = 0; i < count; ++i) {
      consumers.push_back(fork_process([&] {
        auto stream = make_stream();
        const auto same = client.open_event("ready");
        const void* cell = memory.data();
        if (wait == Wait::yes) stream.block(same, Ticket{1});
        const auto& value = stream.load(cell);
        if (wait == Wait::yes && on_gpu()) EXPECT_TRUE(stream.is_held_up());
        ++*queued;
        stream.finish();
        seen->at(i) = value;
      }));
    }
    if (wait == Wait::yes) {
      daemon.await_sleepers(static_cast<int>(count));
    } else {
      for (auto& consumer : consumers) consumer.expect_success();
    }

    auto producer = fork_process([&] {
      auto stream = make_stream();
      void* cell = memory.data();
      stream.hold_until(gate);
      stream.store(cell, 42);
      EXPECT_EQ(stream.record(ready), Ticket{1});
      stream.finish();
    });
    if (on_gpu()) wait_until("the reads to be queued", [&] { return *queued == count; });
    gate.raise();
    producer.expect_success();
    for (auto& consumer : consumers) consumer.expect_success();
    return {seen->begin(), seen->begin() + count};
  }

  // Passes numbers through a ring of cells, and returns how many arrived wrong.
  std::uint64_t wrong_values_in(std::uint64_t rounds, Wait wait) {
    constexpr std::uint64_t cells = 128;
    const auto ready = create("ready");
    const auto done = create("done");
    const auto memory = create_memory();
    const Shared<std::uint64_t> wrong;
    const auto cell = [&](std::uint64_t round) {
      return static_cast<std::uint64_t*>(memory.data()) + round % cells;
    };

    auto producer = fork_process([&] {
      auto stream = make_stream();
      for (std::uint64_t round = 1; round <= rounds; ++round) {
        if (wait == Wait::yes && round > cells) stream.block(done, Ticket{round - cells});
        stream.store(cell(round), round);
        ASSERT_EQ(stream.record(ready), Ticket{round});
      }
      stream.finish();
    });
    if (wait == Wait::no) producer.expect_success();
    in_process([&] {
      auto stream = make_stream();
      std::vector<const std::uint64_t*> values;
      for (std::uint64_t round = 1; round <= rounds; ++round) {
        stream.block(ready, Ticket{round});
        values.push_back(&stream.load(cell(round)));
        stream.record(done);
      }
      stream.finish();
      for (std::uint64_t round = 1; round <= rounds; ++round) *wrong += *values[round - 1] != round ? 1U : 0U;
    });
    producer.expect_success();
    EXPECT_EQ(ready.completed(), Ticket{rounds});
    return *wrong;
  }

  std::uint64_t within_one_process(Wait wait) {
    const Shared<std::uint64_t> seen;
    in_process([&] {
      const auto ready = create("ready");
      const auto same = client.open_event("ready");
      const auto memory = create_memory();
      void* cell = memory.data();
      const Signal gate;
      std::thread producer([&] {
        auto stream = make_stream();
        stream.hold_until(gate);
        stream.store(cell, 42);
        stream.record(ready);
        stream.finish();
      });
      if (!on_gpu() && wait == Wait::yes) gate.raise();
      auto stream = make_stream();
      if (wait == Wait::yes) stream.block(same, Ticket{1});
      const auto& value = stream.load(cell);
      if (wait == Wait::no) stream.finish();
      if (wait == Wait::yes && on_gpu()) EXPECT_TRUE(stream.is_held_up());
      gate.raise();
      stream.finish();
      producer.join();
      *seen = value;
    });
    return *seen;
  }
};
CUEV_IN_EVERY_MODE(OrderingTest);

TEST_P(OrderingTest, WaitBeforeRecordSeesTheData) { EXPECT_EQ(consumers_first(1, Wait::yes), Values{42}); }
TEST_P(OrderingTest, ControlReadBeforeRecordMissesTheData) {
  EXPECT_EQ(consumers_first(1, Wait::no), Values{0});
}

TEST_P(OrderingTest, EightWaitersSeeTheData) { EXPECT_EQ(consumers_first(8, Wait::yes), Values(8, 42)); }
TEST_P(OrderingTest, ControlEightReadersMissTheData) {
  EXPECT_EQ(consumers_first(8, Wait::no), Values(8, 0));
}

TEST_P(OrderingTest, OneEventOrdersAHundredThousandRounds) {
  EXPECT_EQ(wrong_values_in(100'000, Wait::yes), 0);
}
TEST_P(OrderingTest, ControlRoundsOverwriteEachOther) { EXPECT_GT(wrong_values_in(1000, Wait::no), 0); }

TEST_P(OrderingTest, RecorderAndWaiterInOneProcess) { EXPECT_EQ(within_one_process(Wait::yes), 42); }
TEST_P(OrderingTest, ControlReaderInOneProcessMissesTheData) { EXPECT_EQ(within_one_process(Wait::no), 0); }

TEST_P(OrderingTest, ThreadsOfSeveralProcessesGetEveryTicketOnce) {
  constexpr std::size_t each = 500;
  constexpr std::size_t total = each * 4;
  const auto event = create("event", {.keep = true});
  const Shared<std::array<std::atomic<int>, total + 1>> times_given;
  const auto record_many = [&] {
    const auto stream = make_stream();
    for (std::size_t i = 0; i < each; ++i) ++times_given->at(stream.record(event).value());
    stream.finish();
  };
  const auto two_threads = [&] {
    const std::jthread other(record_many);
    record_many();
  };
  auto first = fork_process(two_threads);
  auto second = fork_process(two_threads);
  for (Ticket seen; seen < Ticket{total};) {
    const Ticket newer = event.wait_next(seen, kLongTimeout);
    ASSERT_GT(newer, seen);
    seen = newer;
  }
  first.expect_success();
  second.expect_success();
  EXPECT_EQ(std::count(times_given->begin() + 1, times_given->end(), 1), total);
  EXPECT_EQ(event.completed(), Ticket{total});
}

class StreamOrderingTest : public ModeTest {
 protected:
  // A slow stream stores 42 and records, then a fast one records. Returns what a waiter for the second sees.
  std::uint64_t after_second_record(bool same_event) {
    const auto first = create("first");
    const auto second = same_event ? client.open_event("first") : create("second");
    const auto memory = create_memory();
    const Shared<std::uint64_t> seen;
    const Signal gate;

    auto slow = fork_process([&] {
      auto stream = make_stream();
      void* cell = memory.data();
      stream.hold_until(gate);
      stream.store(cell, 42);
      stream.record(first);
      stream.finish();
    });
    wait_until("the first record", [&] { return first.issued() == Ticket{1}; });
    in_process([&] {
      const auto fast = make_stream();
      auto reader = make_stream();
      const void* cell = memory.data();
      reader.block(second, fast.record(second));
      const auto& value = reader.load(cell);
      if (same_event) {
        EXPECT_TRUE(reader.is_held_up());
        EXPECT_EQ(second.completed(), Ticket{0});
      } else {
        reader.finish();
      }
      gate.raise();
      reader.finish();
      *seen = value;
    });
    slow.expect_success();
    return *seen;
  }
};
CUEV_ON_STREAMS(StreamOrderingTest);

TEST_P(StreamOrderingTest, RecordsOfTwoProcessesCompleteInOrder) { EXPECT_EQ(after_second_record(true), 42); }
TEST_P(StreamOrderingTest, ControlRecordsOfTwoEventsOvertake) { EXPECT_EQ(after_second_record(false), 0); }

TEST_P(StreamOrderingTest, RecordsOnTwoStreamsOfOneProcessCompleteInOrder) {
  in_process([&] {
    const auto event = create("event");
    const Signal gate;
    auto slow = make_stream();
    const auto fast = make_stream();
    slow.hold_until(gate);
    slow.record(event);
    EXPECT_EQ(fast.record(event), Ticket{2});
    EXPECT_TRUE(fast.is_held_up());
    EXPECT_EQ(event.completed(), Ticket{0});
    gate.raise();
    slow.finish();
    fast.finish();
    EXPECT_EQ(event.completed(), Ticket{2});
  });
}

}  // namespace
}  // namespace cuev::test
