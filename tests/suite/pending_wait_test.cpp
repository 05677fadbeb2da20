// What else a process may do with CUDA while cuev is at work in it.
#include <future>

#include "tests/harness/fixtures.hpp"
#include "tests/harness/messages.hpp"

namespace cuev::test {
namespace {

using driver::cuda;

bool has_thread(const std::string& name) {
  const std::filesystem::directory_iterator threads("/proc/self/task");
  return std::any_of(begin(threads), end(threads),
                     [&](const auto& thread) { return read_file(thread.path() / "comm") == name + '\n'; });
}

class PendingWaitTest : public ModeTest {
 protected:
  // A waiter blocks its stream behind a pending record, and then does `action`, which may wait for that
  // stream. The data must be right, and on a counter a callback for the recorder's death must end the wait.
  void check(const Environment& environment, const std::function<void(const Lane&, CUdeviceptr)>& action) {
    const auto memory = create_memory();
    for (const bool recorder_dies : {false, true}) {
      if (recorder_dies && GetParam() == Mode::Ipc) return;
      const auto event = create({});
      const Signal gate;
      const Signal acting;
      auto recorder = fork_process([&] {
        Lane lane(0);
        void* cell = memory.data();
        lane.hold_until(gate);
        lane.store(cell, 42);
        lane.record(event);
        lane.finish();
      });
      auto waiter = fork_process([&] {
        test::apply(environment);
        Lane lane(0);
        const void* cell = memory.data();
        CUdeviceptr allocation = 0;
        cuda().mem_alloc(&allocation, 64);
        wait_until("the record", [&] { return event.issued() == Ticket{1}; });
        const auto subscription = event.on_broken([](const PeerLost& /*error*/) {});
        acting.raise();
        lane.block(event, Ticket{1});
        action(lane, allocation);
        const std::uint64_t& value = lane.load(cell);
        lane.finish();
        if (recorder_dies) {
          EXPECT_THROW(event.synchronize(kPatience), PeerLost);
        } else {
          EXPECT_EQ(value, 42);
        }
      });
      acting.await();
      EXPECT_EQ(waiter.wait(support::Deadline(150ms)), std::nullopt);
      if (recorder_dies) {
        recorder.kill();
      } else {
        gate.raise();
        recorder.expect_success();
      }
      waiter.expect_success();
    }
  }

  // Each process queues a wait for the other and a record for it, on streams of their own, and launches a
  // kernel.
  void check_ping_pong(const Environment& environment) {
    const std::array events{create({}), create({})};
    const auto play = [&](std::size_t side) {
      test::apply(environment);
      const Lane waiting(0);
      const Lane recording(0);
      const Kernel kernel("empty");
      for (Ticket round{1}; round <= Ticket{200}; round = round.next()) {
        if (side == 0) recording.record(events[0]);
        waiting.block(events.at(1 - side), round);
        kernel.launch(waiting);
        if (side == 1) recording.record(events[1]);
      }
      waiting.finish();
      recording.finish();
    };
    auto first = fork_process([&] { play(0); });
    in_process([&] { play(1); });
    first.expect_success();
    EXPECT_EQ(events[1].completed(), Ticket{200});
  }

  static void launch_for_the_first_time(const Lane& lane, CUdeviceptr /*allocation*/) {
    Kernel("first").launch(lane);
  }
};
CUEV_ON_STREAMS(PendingWaitTest);

TEST_P(PendingWaitTest, FreeingMemory) {
  check({}, [](const Lane& /*lane*/, CUdeviceptr allocation) { cuda().mem_free(allocation); });
}

TEST_P(PendingWaitTest, AKernelsFirstLaunch) { check({}, launch_for_the_first_time); }

TEST_P(PendingWaitTest, BlockingLaunches) {
  check({{"CUDA_LAUNCH_BLOCKING", "1"}}, launch_for_the_first_time);
  check_ping_pong({{"CUDA_LAUNCH_BLOCKING", "1"}});
}

TEST_P(PendingWaitTest, OneHardwareQueue) {
  check({{"CUDA_DEVICE_MAX_CONNECTIONS", "1"}}, launch_for_the_first_time);
  check_ping_pong({{"CUDA_DEVICE_MAX_CONNECTIONS", "1"}});
}

// A block that had queued its wait early would deadlock here.
TEST_P(PendingWaitTest, AnotherThreadFreesMemoryBeforeItMakesTheAwaitedRecord) {
  const auto event = create({});
  in_process([&] {
    const Lane lane(0);
    auto recorder = std::async(std::launch::async, [&] {
      const Lane own(0);
      daemon.await_sleepers(1);
      CUdeviceptr allocation = 0;
      cuda().mem_alloc(&allocation, 64);
      cuda().mem_free(allocation);
      own.record(event);
      own.finish();
    });
    lane.block(event, Ticket{1});
    lane.finish();
    recorder.get();
    EXPECT_TRUE(event.query());
  });
}

class CaptureTest : public ModeTest {
 protected:
  // Runs `work` on another thread, during a capture in the strictest mode. Throws if the capture is spoiled.
  static void capture_beside(const std::function<void(Lane&)>& work) {
    Lane capturing(0);
    Lane other(0);
    const Kernel kernel("empty");
    const Graph graph(capturing, [&] {
      kernel.launch(capturing);
      std::async(std::launch::async, [&, context = driver::current_context()] {
        const driver::ContextScope scope(context);
        work(other);
      }).get();
    });
    graph.replay();
    capturing.finish();
  }
};
CUEV_ON_STREAMS(CaptureTest);

TEST_P(CaptureTest, IsSpoiledByARawSynchronize) {
  in_process([] {
    EXPECT_THROW(capture_beside([](Lane& /*lane*/) { cuda().ctx_synchronize.unchecked(); }), CudaError);
  });
}

TEST_P(CaptureTest, SurvivesEveryKindOfCallAndTheBackgroundThreads) {
  in_process([&] {
    const Signal gate;
    capture_beside([&](Lane& lane) {
      {
        const auto event = create({});
        const auto pinned = client.create_buffer({}, 4096, host);
        pinned.pin();
        const auto word =
            make_for_good<driver::HostRegistration>(gate.address(), sizeof(std::uint64_t)).address();
        cuda().stream_wait_value(lane.stream(), word, 1, CU_STREAM_WAIT_VALUE_GEQ);
        lane.block(event, lane.record(event));
        EXPECT_THROW(event.synchronize(400ms), TimeoutError);  // long enough for the context to be examined
        gate.raise();
        event.synchronize(kPatience);

        const auto channel = create_channel(2);
        const auto producer = channel.producer();
        const auto consumer = channel.consumer();
        static_cast<void>(producer.acquire(lane.stream()));
        Slot first = producer.acquire(lane.stream());
        Slot second = producer.acquire(lane.stream());
        fill_and_publish(lane, second, 2);
        fill_and_publish(lane, first, 1);
        EXPECT_EQ(metadata_of(consumer.receive(lane.stream(), kPatience)), 1);

        Event start({.timing = true});
        Event end({.timing = true});
        start.record(lane.stream());
        end.record(lane.stream());
        end.synchronize();
        EXPECT_TRUE(start.query());
        EXPECT_GE((end - start).count(), 0);
      }
      wait_until("the unmapping", [] {
        const std::string maps = read_file("/proc/self/maps");
        return maps.find("cuev-buffer") == std::string::npos && !has_thread("cuev-janitor");
      });
    });
  });
}

}  // namespace
}  // namespace cuev::test
