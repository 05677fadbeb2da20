// A recorder that lives on without its CUDA context.

#include "tests/harness/fixtures.hpp"

#include "support/format.hpp"

namespace cuev::test {
namespace {

using driver::cuda;

class LostContextTest : public ModeTest {
 protected:
  // Completes ticket 1, does `then`, and lives on until the test is over.
  Child fork_recorder(const SharedEvent& event,
                      const std::function<void(TestStream&, const Kernel& trap)>& then) {
    return fork_process([&] {
      TestStream& stream = lasting_stream();
      const Kernel trap("trap");
      event.synchronize(stream.record(event), kLongTimeout);
      then(stream, trap);
      over.await();
    });
  }

  void expect_break(const SharedEvent& event, Child& recorder) {
    EXPECT_THAT(
        [&] { event.synchronize(Ticket{2}, kLongTimeout); },
        fails_with<PeerLost>(support::format("pid {}", recorder.pid()), "lost its CUDA context", "broken"));
    EXPECT_TRUE(event.query(Ticket{1}));
    EXPECT_EQ(create("event").issued(), Ticket{0});
    over.raise();
    recorder.expect_success();
  }

  Signal gate;
  Signal over;
};
CUEV_ON_STREAMS(LostContextTest);

TEST_P(LostContextTest, AFaultWithARecordPendingBreaksTheEventAndFreesWaiters) {
  const auto event = create("event");
  auto recorder = fork_recorder(event, [&](TestStream& stream, const Kernel& trap) {
    stream.hold_until(gate);
    trap.launch(stream);
    stream.record(event);
  });
  in_process([&] {
    const TestStream stream(0);
    stream.block(event, Ticket{2});
    gate.raise();
    EXPECT_THROW(event.synchronize(Ticket{2}, kLongTimeout), PeerLost);
    if (GetParam() == Mode::Counter) stream.finish();
    ::_exit(HasFailure() ? 1 : 0);
  });
  expect_break(event, recorder);
}

TEST_P(LostContextTest, AFaultWithNothingPendingEndsASleepersWait) {
  const auto event = create("event");
  auto recorder = fork_recorder(event, [](TestStream& stream, const Kernel& trap) { trap.launch(stream); });
  expect_break(event, recorder);
}

TEST_P(LostContextTest, ARecordAfterAFaultSaysWhatToDoAndBreaksTheEventAtOnce) {
  const auto event = create("event");
  auto recorder = fork_recorder(event, [&](TestStream& stream, const Kernel& trap) {
    trap.launch(stream);
    EXPECT_THROW(stream.finish(), CudaError);
    EXPECT_THAT([&] { stream.record(event); }, fails_with<CudaError>("\"event\"", "faulted", "restart"));
    EXPECT_THROW(static_cast<void>(event.query(Ticket{2})), PeerLost);
    gate.raise();
  });
  gate.await();
  expect_break(event, recorder);
}

TEST_P(LostContextTest, AResetStraightAfterAFaultHidesNothing) {
  const auto event = create("event");
  auto recorder = fork_recorder(event, [&](TestStream& stream, const Kernel& trap) {
    stream.hold_until(gate);
    trap.launch(stream);
    stream.record(event);
    gate.raise();
    EXPECT_THROW(stream.finish(), CudaError);
    cuda().primary_reset(0);
  });
  expect_break(event, recorder);
}

// The driver finishes queued work first. The waiter keeps the background thread asking it meanwhile.
TEST_P(LostContextTest, AResetAloneLosesNoRecordAndTheNewContextCarriesOn) {
  const auto event = create("event");
  auto recorder = fork_recorder(event, [&](TestStream& stream, const Kernel& /*trap*/) {
    stream.hold_until(gate);
    stream.record(event);
    cuda().primary_reset(0);
    TestStream& next = lasting_stream();
    EXPECT_THROW(event.synchronize(Ticket{3}, 400ms), TimeoutError);
    next.record(event);
  });
  wait_until("the record", [&] { return event.issued() == Ticket{2}; });
  EXPECT_THROW(event.synchronize(Ticket{2}, 400ms), TimeoutError);
  gate.raise();
  event.synchronize(Ticket{3}, kLongTimeout);
  over.raise();
  recorder.expect_success();
}

TEST_P(LostContextTest, TheSlotComesBackWhileTheRecorderStillLives) {
  const Daemon small({"--max-events", "1"});
  client = small.connect();
  in_process([&] {
    TestStream& stream = lasting_stream();
    const Kernel trap("trap");
    auto event = create("event");
    stream.hold_until(gate);
    trap.launch(stream);
    stream.record(event);
    gate.raise();
    EXPECT_THROW(event.synchronize(kLongTimeout), PeerLost);
    event.close();
    await_free_slots(client, 1);
  });
}

// On an `ipc` channel the host's publish takes the channel's own stream, and on any a put-off one does.
TEST_P(LostContextTest, AChannelsOwnStreamIsMadeAgainAfterAReset) {
  const auto channel = create_channel(4);
  in_process([&] {
    auto producer = channel.producer();
    for (std::uint64_t life = 0; life < 2; ++life) {
      if (life > 0) cuda().primary_reset(0);
      TestStream& stream = lasting_stream();
      const Signal held;
      auto first = producer.acquire(host, kLongTimeout);
      auto second = producer.acquire(stream.where(), kLongTimeout);
      stream.hold_until(held);
      second.publish(stream.where(), 8);
      first.publish(host, 8);
      held.raise();
      channel.synchronize(Ticket{2 * life + 2}, kLongTimeout);
    }
  });
}

using CudaResetTest = CudaTest;

TEST_F(CudaResetTest, SlotsAndMessagesFromBeforeAResetGoBackWithoutTheirStreams) {
  in_process([&] {
    const auto channel = client.create_channel("channel", 8, host, {.slots = 3});
    auto producer = channel.producer();
    auto consumer = channel.consumer();
    const TestStream& stream = lasting_stream();
    for (int sent = 0; sent < 2; ++sent) producer.acquire(host).publish(host, 8);
    {
      const auto first = consumer.receive(stream.where(), kLongTimeout);
      consumer.receive(stream.where(), kLongTimeout).release(stream.where());
      const auto unused = producer.acquire(stream.where(), kLongTimeout);
      cuda().primary_reset(0);
    }
    for (std::uint64_t ticket = 3; ticket <= 6; ++ticket) {
      producer.acquire(host, kLongTimeout).publish(host, 8);
      EXPECT_EQ(consumer.receive(host, kLongTimeout).ticket(), Ticket{ticket});
    }
  });
}

// Its work may have been dropped by a fault, of which the reset leaves no sign.
TEST_F(CudaResetTest, APublishThatWaitedItsTurnThroughAResetIsNotSent) {
  in_process([&] {
    const auto channel = client.create_channel("channel", 8, host, {.slots = 3});
    auto producer = channel.producer();
    const TestStream& stream = lasting_stream();
    auto first = producer.acquire(host);
    producer.acquire(stream.where()).publish(stream.where(), 8);
    cuda().primary_reset(0);
    first.publish(host, 8);
    EXPECT_THAT([&] { return producer.acquire(host, kLongTimeout); }, fails_with<CudaError>("reset"));
  });
}

TEST_F(CudaResetTest, PinPinsAgainAtTheSameAddress) {
  in_process([&] {
    auto buffer = client.create_buffer("pinned", 4096, host);
    void* const data = buffer.data();
    for (int life = 0; life < 3; ++life) {
      if (life == 2) lasting_stream();  // the program, and not `pin`, starts the context again
      buffer.pin();
      const driver::ContextScope scope(driver::lasting_primary(0));
      CUdeviceptr registered = 0;
      EXPECT_EQ(cuda().host_get_device_pointer.unchecked(&registered, data, 0), CUDA_SUCCESS) << life;
      EXPECT_EQ(buffer.data(), data);
      if (life < 2) cuda().primary_reset(0);
    }
    buffer.close();
    wait_until("the unmapping",
               [] { return read_file("/proc/self/maps").find("cuev-buffer") == std::string::npos; });
  });
}

using CudaOwnContextTest = CudaTest;

TEST_F(CudaOwnContextTest, AFaultWithARecordPendingBreaksTheEventThoughTheRecorderMakesNoMoreCalls) {
  const auto event = client.create_counter("event");
  const Signal gate;
  auto recorder = fork_process([&] {
    driver::start();
    CUcontext own = nullptr;
    cuda().ctx_create(&own, nullptr, 0, 0, 0);
    const Kernel trap("trap");
    event.synchronize(event.record(nullptr), kLongTimeout);
    cuda().stream_wait_value(nullptr, TestStream::reach(gate), 1, CU_STREAM_WAIT_VALUE_GEQ);
    trap.launch(TestStream(std::nullopt));  // on the default stream
    event.record(nullptr);
    wait_to_be_killed();
  });
  wait_until("the record", [&] { return event.issued() == Ticket{2}; });
  EXPECT_THROW(event.synchronize(Ticket{2}, 400ms), TimeoutError);
  gate.raise();
  EXPECT_THAT([&] { event.synchronize(Ticket{2}, kLongTimeout); },
              fails_with<PeerLost>("lost its CUDA context"));
  EXPECT_TRUE(event.query(Ticket{1}));
}

TEST_F(CudaOwnContextTest, ARecordThatIsHeldUpDelaysNoneOnAnotherStream) {
  const auto held_up = client.create_counter("held up");
  const auto event = client.create_counter("event");
  in_process([&] {
    driver::start();
    CUcontext own = nullptr;
    cuda().ctx_create(&own, nullptr, 0, 0, 0);
    std::array<CUstream, 2> streams{};
    for (CUstream& stream : streams) cuda().stream_create(&stream, CU_STREAM_NON_BLOCKING);
    const Signal gate;
    event.synchronize(event.record(streams[1]), kLongTimeout);
    cuda().stream_wait_value(streams[0], TestStream::reach(gate), 1, CU_STREAM_WAIT_VALUE_GEQ);
    held_up.record(streams[0]);
    for (int records = 0; records < 3; ++records) event.synchronize(event.record(streams[1]), kLongTimeout);
    EXPECT_FALSE(held_up.query(Ticket{1}));
    gate.raise();
    held_up.synchronize(Ticket{1}, kLongTimeout);
  });
}

}  // namespace
}  // namespace cuev::test
