// Items with parts on a GPU, and the streams that copy them.
#include "tests/suite/queue/queue_test.hpp"

namespace cuev::test {
namespace {

// Eight bytes on the current context's GPU.
class GpuWord {
 public:
  explicit GpuWord(TestStream& stream) : stream_(stream) { driver::cuda().mem_alloc(&address_, 8); }

  [[nodiscard]] void* address() const { return reinterpret_cast<void*>(address_); }

  void put_into(const Queue& queue, std::uint64_t value) const {
    stream_.store(address(), value);
    queue.put(std::array{QueuePart{address(), 8, true}}, stream_.get(), kLongTimeout);
  }

  // The result is there once the stream has finished.
  const std::uint64_t& copy_from(QueueItem item) const {
    item.copy(std::array{QueueTarget{0, address(), true}}, stream_.get());
    return stream_.load(address());
  }

 private:
  TestStream& stream_;
  CUdeviceptr address_ = 0;
};

class QueueStreamTest : public ModeTest {
 protected:
  Child fork_held_producer(const Signal& gate, std::uint64_t first) {
    const Signal has_put;
    auto producer = fork_process([&] {
      auto stream = make_stream();
      const GpuWord word(stream);
      word.put_into(queue, first);
      queue.flush();
      stream.hold_until(gate);
      word.put_into(queue, first + 1);
      stream.store(word.address(), 0);  // the sender may overwrite it at once
      put_number(queue, first + 2);
      has_put.raise();
      gate.await();
    });
    has_put.await();
    return producer;
  }

  std::uint64_t get_to_host(const TestStream& stream) const {
    std::uint64_t value = 0;
    queue.get(kLongTimeout).copy(std::array{QueueTarget{0, &value}}, stream.get());
    return value;
  }

  Queue queue =
      client.create_queue({}, {.kind = GetParam() == Mode::Ipc ? EventKind::ipc : EventKind::counter});
};
CUEV_ON_STREAMS(QueueStreamTest);

TEST_P(QueueStreamTest, APendingItemHoldsUpOnlyItsOwnProducer) {
  const Signal gate;
  auto producer = fork_held_producer(gate, 10);
  put_number(queue, 20);
  in_process([&] {
    const auto stream = make_stream();
    EXPECT_EQ(get_to_host(stream), 10);
    EXPECT_EQ(get_to_host(stream), 20);
    EXPECT_FALSE(queue.try_get());
    EXPECT_FALSE(Waitable(queue).query());
    gate.raise();
    wait_any({queue}, kLongTimeout);
    EXPECT_EQ(get_to_host(stream), 11);
    EXPECT_EQ(get_to_host(stream), 12);
  });
  producer.expect_success();
}

TEST_P(QueueStreamTest, AnItemWhoseProducerDiedWithTheCopyPendingIsNeverGiven) {
  const Signal gate;
  fork_held_producer(gate, 10).kill();
  in_process([&] {
    const auto stream = make_stream();
    EXPECT_EQ(get_to_host(stream), 10);
    EXPECT_EQ(get_to_host(stream), 12);
    EXPECT_THROW(get_to_host(stream), PeerLost);
    EXPECT_EQ(queue.size(), 0);
    stream.finish();
  });
}

TEST_P(QueueStreamTest, PutMakesLargerSegmentsWithoutWaitingForItsStream) {
  constexpr std::size_t bytes = 1 << 20;
  constexpr std::uint64_t items = 12;
  in_process([&] {
    const Signal gate;
    auto stream = make_stream();
    const auto source = create_memory(bytes);
    const std::array parts{QueuePart{source.data(), bytes, true}};
    stream.hold_until(gate);
    for (std::uint64_t number = 0; number < items; ++number) {
      stream.store(source.data(), number);
      queue.put(parts, stream.get(), kLongTimeout);
    }
    EXPECT_THROW(queue.flush(1ms), TimeoutError);
    gate.raise();
    for (std::uint64_t number = 0; number < items; ++number) {
      const auto item = queue.get(kLongTimeout);
      const std::uint64_t& value = stream.load(item.part().data);
      stream.finish();
      EXPECT_EQ(value, number);
    }
  });
}

TEST_P(QueueStreamTest, ItemsOutliveASenderThatExitsAtOnce) {
  in_process([&] {
    const GpuWord word(lasting_stream());
    for (const std::uint64_t value : {1U, 2U}) word.put_into(queue, value);
    exit_now();
  });
  in_process([&] {
    auto stream = make_stream();
    const GpuWord word(stream);
    const std::uint64_t& copied = word.copy_from(queue.get(kLongTimeout));
    auto item = queue.get(kLongTimeout);
    EXPECT_EQ(item.device(), Device::ordinal(0));
    const std::uint64_t& in_place = stream.load(item.part().data);
    item.release(stream.get());
    stream.finish();
    EXPECT_EQ(copied, 1);
    EXPECT_EQ(in_place, 2);
  });
}

// Without the consumer's ticket, each put would reuse the memory at the front of its segment.
TEST_P(QueueStreamTest, MemoryIsNotReusedWhileAConsumersStreamHasYetToReadIt) {
  const Signal is_queued;
  const Signal gate;
  auto consumer = fork_process([&] {
    auto stream = make_stream();
    const GpuWord word(stream);
    auto first = queue.get(kLongTimeout);
    stream.hold_until(gate);
    const std::uint64_t& value = word.copy_from(std::move(first));
    is_queued.raise();
    gate.await();
    stream.finish();
    EXPECT_EQ(value, 1);
  });
  in_process([&] {
    auto stream = make_stream();
    const GpuWord word(stream);
    word.put_into(queue, 1);
    is_queued.await();
    word.put_into(queue, 2);
    queue.flush(kLongTimeout);
  });
  gate.raise();
  consumer.expect_success();
}

TEST_P(QueueStreamTest, AHostItemIsUploadedFromItsSegment) {
  put_number(queue, 7);
  in_process([&] {
    auto stream = make_stream();
    const std::uint64_t& value = GpuWord(stream).copy_from(queue.get(kLongTimeout));
    stream.finish();
    EXPECT_EQ(value, 7);
  });
}

TEST_P(QueueStreamTest, OneProducersItemsKeepTheirOrderAcrossGpus) {
  if (count_gpus() < 2) GTEST_SKIP() << "this needs 2 GPUs";
  in_process([&] {
    for (const int value : {0, 1, 2}) {
      TestStream stream(value % 2);
      GpuWord(stream).put_into(queue, static_cast<std::uint64_t>(value));
      stream.finish();
    }
  });
  in_process([&] {
    for (const int value : {0, 1, 2}) {
      TestStream stream(value % 2);
      auto item = queue.get(kLongTimeout);
      EXPECT_EQ(item.device(), Device::ordinal(value % 2));
      const std::uint64_t& copied = GpuWord(stream).copy_from(std::move(item));
      stream.finish();
      EXPECT_EQ(copied, value);
    }
  });
}

TEST_P(QueueStreamTest, AnItemStaysForOthersIfThisProcessCannotUseItsGpu) {
  in_process([&] {
    auto stream = make_stream();
    GpuWord(stream).put_into(queue, 1);
    queue.flush();
  });
  in_process([&] {
    apply({{"CUDA_VISIBLE_DEVICES", ""}});
    EXPECT_THAT([&] { static_cast<void>(queue.get(kLongTimeout)); }, fails_with<Error>("cannot map"));
  });
  in_process([&] { EXPECT_EQ(get_to_host(make_stream()), 1); });
}

}  // namespace
}  // namespace cuev::test
