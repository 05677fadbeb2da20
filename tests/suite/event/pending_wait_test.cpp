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
  void check(const Environment& environment,
             const std::function<void(const TestStream&, CUdeviceptr)>& action) {
    const auto memory = create_memory();
    for (const bool recorder_dies : {false, true}) {
      if (recorder_dies && GetParam() == Mode::Ipc) return;
      const auto event = create({});
      const Signal gate;
      const Signal acting;
      auto recorder = fork_process([&] {
        TestStream stream(0);
        void* cell = memory.data();
        stream.hold_until(gate);
        stream.store(cell, 42);
        stream.record(event);
        stream.finish();
      });
      auto waiter = fork_process([&] {
        test::apply(environment);
        TestStream stream(0);
        const void* cell = memory.data();
        CUdeviceptr allocation = 0;
        cuda().mem_alloc(&allocation, 64);
        wait_until("the record", [&] { return event.issued() == Ticket{1}; });
        const auto subscription = event.on_broken([](const PeerLost& /*error*/) {});
        stream.block(event, Ticket{1});
        acting.raise();
        action(stream, allocation);
        const std::uint64_t& value = stream.load(cell);
        stream.finish();
        if (recorder_dies) {
          EXPECT_THROW(event.synchronize(kLongTimeout), PeerLost);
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
      const TestStream waiting(0);
      const TestStream recording(0);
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

  static void launch_for_the_first_time(const TestStream& stream, CUdeviceptr /*allocation*/) {
    Kernel("first").launch(stream);
  }
};
CUEV_ON_STREAMS(PendingWaitTest);

TEST_P(PendingWaitTest, FreeingMemory) {
  check({}, [](const TestStream& /*stream*/, CUdeviceptr allocation) { cuda().mem_free(allocation); });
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
    const TestStream stream(0);
    auto recorder = std::async(std::launch::async, [&] {
      const TestStream own(0);
      daemon.await_sleepers(1);
      CUdeviceptr allocation = 0;
      cuda().mem_alloc(&allocation, 64);
      cuda().mem_free(allocation);
      own.record(event);
      own.finish();
    });
    stream.block(event, Ticket{1});
    stream.finish();
    recorder.get();
    EXPECT_TRUE(event.query());
  });
}

class CaptureTest : public ModeTest {
 protected:
  // Runs `work` on another thread, during a capture in the strictest mode. Throws if the capture is spoiled.
  static void capture_beside(const std::function<void(TestStream&)>& work) {
    TestStream capturing(0);
    TestStream other(0);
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
    EXPECT_THROW(capture_beside([](TestStream& /*stream*/) { cuda().ctx_synchronize.unchecked(); }),
                 CudaError);
  });
}

TEST_P(CaptureTest, SurvivesEveryKindOfCallAndTheBackgroundThreads) {
  in_process([&] {
    const Signal gate;
    capture_beside([&](TestStream& stream) {
      {
        const auto event = create({});
        const auto pinned = client.create_buffer({}, 4096, host);
        pinned.pin();
        const auto word =
            make_leaked<driver::HostRegistration>(gate.address(), sizeof(std::uint64_t)).address();
        cuda().stream_wait_value(stream.get(), word, 1, CU_STREAM_WAIT_VALUE_GEQ);
        stream.block(event, stream.record(event));
        EXPECT_THROW(event.synchronize(400ms), TimeoutError);  // long enough for the context to be examined
        gate.raise();
        event.synchronize(kLongTimeout);

        const auto channel = create_channel(2);
        const auto producer = channel.producer();
        const auto consumer = channel.consumer();
        static_cast<void>(producer.acquire(stream.get()));
        Slot first = producer.acquire(stream.get());
        Slot second = producer.acquire(stream.get());
        fill_and_publish(stream, second, 2);
        fill_and_publish(stream, first, 1);
        EXPECT_EQ(metadata_of(consumer.receive(stream.get(), kLongTimeout)), 1);

        Event start({.timing = true});
        Event end({.timing = true});
        start.record(stream.get());
        end.record(stream.get());
        end.synchronize();
        EXPECT_TRUE(start.query());
        EXPECT_GE((end - start).count(), 0);
      }
      wait_until("the unmapping", [] {
        const std::string maps = read_file("/proc/self/maps");
        return maps.find("cuev-buffer") == std::string::npos && !has_thread("cuev-deleter");
      });
    });
  });
}

}  // namespace
}  // namespace cuev::test
