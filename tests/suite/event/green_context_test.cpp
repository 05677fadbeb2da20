// A green context is a share of a GPU's primary context, with streams of its own.

#include <future>
#include <iostream>
#include <thread>

#include "driver/gpus.hpp"
#include "support/format.hpp"
#include "tests/harness/fixtures.hpp"

namespace cuev::test {
namespace {

using driver::ContextScope;
using driver::cuda;

// CUDA 12.0's headers declare none of these.
template <class... Arguments>
void call(const char* symbol, int version, Arguments... arguments) {
  const auto function = reinterpret_cast<CUresult (*)(Arguments...)>(driver::find_function(symbol, version));
  if (function == nullptr) throw std::runtime_error(support::format("the driver lacks {}", symbol));
  driver::Function<CUresult (*)(Arguments...)>{function, symbol}(arguments...);
}

bool is_simulated() { return Device::ordinal(0).uuid().starts_with("GPU-a0a0a0a0-a0a0"); }

// A description of a few of GPU 0's multiprocessors.
void* some_multiprocessors() {
  if (is_simulated()) return nullptr;
  struct alignas(16) Resource {
    std::array<std::byte, 512> bytes{};  // a CUdevResource has 144
  };
  static Resource all;
  static Resource part;
  static Resource rest;
  constexpr int type_sm = 1;
  unsigned groups = 1;
  void* description = nullptr;
  call("cuDeviceGetDevResource", 12040, CUdevice{0}, &all, type_sm);
  call("cuDevSmResourceSplitByCount", 12040, &part, &groups, &all, &rest, 0U, 8U);
  call("cuDevResourceGenerateDesc", 12040, &description, &part, 1U);
  return description;
}

enum class Way { stream_alone, current_with_default_stream, current_with_own_stream };

// A green context on GPU 0 and a stream of it, beside a stream of the primary context.
class Green {
 public:
  explicit Green(Way way) {
    for (const Signal& gate : gates_) static_cast<void>(TestStream::reach(gate));
    constexpr unsigned with_default_stream = 1;
    call("cuGreenCtxCreate", 12040, &green_, some_multiprocessors(), CUdevice{0}, with_default_stream);
    call("cuCtxFromGreenCtx", 12040, &context_, green_);
    if (way == Way::stream_alone && driver::find_function("cuGreenCtxStreamCreate", 12050) != nullptr) {
      call("cuGreenCtxStreamCreate", 12050, &stream_, green_, unsigned{CU_STREAM_NON_BLOCKING}, 0);
    } else if (way != Way::current_with_default_stream) {
      const ContextScope scope(context_);
      cuda().stream_create(&stream_, CU_STREAM_NON_BLOCKING);
    }
    if (way != Way::stream_alone) current_.emplace(context_);
  }
  Green(const Green&) = delete;
  Green& operator=(const Green&) = delete;
  ~Green() { release(); }

  [[nodiscard]] CUstream stream() const { return stream_; }
  [[nodiscard]] CUcontext context() const { return context_; }
  [[nodiscard]] CUcontext primary() const { return primary_; }
  [[nodiscard]] CUstream plain() const { return plain_.get(); }

  // Later work on `stream` waits for `release`.
  void hold(CUstream stream) {
    const Signal& gate = gates_.at(gates_used_++);
    CUdeviceptr word = 0;
    {
      const ContextScope scope(primary_);
      word = TestStream::reach(gate);
    }
    const ContextScope scope(context_for(stream));
    cuda().stream_wait_value(stream, word, 1, CU_STREAM_WAIT_VALUE_GEQ);
  }

  void release() const {
    for (std::size_t i = 0; i < gates_used_; ++i) gates_.at(i).raise();
  }

  // That something does not happen is no state to wait for.
  void expect_held_up(CUstream stream) const {
    std::this_thread::sleep_for(100ms);
    EXPECT_EQ(query(stream), CUDA_ERROR_NOT_READY) << driver::describe(query(stream));
  }

  void finish() const {
    release();
    for (CUstream stream : {stream_, plain()}) {
      wait_until("a stream to finish", [&] { return query(stream) != CUDA_ERROR_NOT_READY; });
      cuda().stream_query.check(query(stream));
    }
  }

  void destroy() {
    finish();
    if (stream_ != nullptr) cuda().stream_destroy(stream_);
    current_.reset();
    call("cuGreenCtxDestroy", 12040, green_);
  }

 private:
  [[nodiscard]] CUcontext context_for(CUstream stream) const {
    return stream == plain() || !current_ ? primary_ : context_;
  }

  [[nodiscard]] CUresult query(CUstream stream) const {
    const ContextScope scope(context_for(stream));
    return cuda().stream_query.unchecked(stream);
  }

  const TestStream& plain_ = lasting_stream();
  CUcontext primary_ = driver::current_context();
  std::array<Signal, 2> gates_;
  std::size_t gates_used_ = 0;
  CUgreenCtx_st* green_ = nullptr;
  CUcontext context_ = nullptr;
  CUstream stream_ = nullptr;
  std::optional<ContextScope> current_;
};

class CudaGreenContextTest : public CudaTest {
 protected:
  void SetUp() override {
    CudaTest::SetUp();
    if (IsSkipped()) return;
    const Signal missing;
    in_process([&] {
      if (driver::find_function("cuGreenCtxCreate", 12040) == nullptr) missing.raise();
    });
    if (missing.raised()) GTEST_SKIP() << "the driver has no green contexts";
  }

  // Each time in a new process, in which cuev meets the green context first.
  static void in_every_way(const std::function<void(Green&)>& body) {
    constexpr std::array names{"its stream alone", "current, with its default stream",
                               "current, with a stream"};
    std::vector<std::string> versions{"13000"};
    if (is_simulated()) versions.insert(versions.end(), {"12040", "12080"});
    for (const std::string& version : versions) {
      for (std::size_t way = 0; way < names.size(); ++way) {
        SCOPED_TRACE(support::format("green context: {}{}", names.at(way),
                                     is_simulated() ? ", simulating " + version : ""));
        in_process([&] {
          test::apply({{"CUEV_SIM_VERSION", version}});
          Green green(static_cast<Way>(way));
          body(green);
        });
      }
    }
  }

  static void expect_order_both_ways(Green& green, const SharedEvent& event) {
    CUcontext current = driver::current_context();
    // A kernel's first launch waits for streams that are held up.
    event.synchronize(event.record(green.stream()), kLongTimeout);
    event.synchronize(event.record(green.plain()), kLongTimeout);
    for (const auto& [from, to] :
         {std::pair(green.stream(), green.plain()), {green.plain(), green.stream()}}) {
      green.hold(from);
      const Ticket ticket = event.record(from);
      event.block(to, ticket, kLongTimeout);
      green.expect_held_up(to);
      EXPECT_FALSE(event.query(ticket));
      green.finish();
      event.synchronize(ticket, kLongTimeout);
    }
    EXPECT_EQ(driver::current_context(), current);
  }
};

// What the others rest on, with the driver's own answers.
TEST_F(CudaGreenContextTest, DriverTellsWhichPrimaryContextItShares) {
  in_every_way([](Green& green) {
    CUcontext first_answer = nullptr;
    const CUresult first = cuda().stream_get_ctx.unchecked(green.stream(), &first_answer);
    unsigned long long green_id = 0;
    const CUresult identified = cuda().ctx_get_id.unchecked(green.context(), &green_id);
    CUgreenCtx_st* handle = nullptr;
    ASSERT_NE(cuda().stream_get_green_ctx, nullptr);
    const CUresult asked = cuda().stream_get_green_ctx(green.stream(), &handle);
    std::string answers = support::format(
        "primary {} id {}; green {} id {} ({}); cuStreamGetCtx {} ({}); cuStreamGetGreenCtx {} ({})",
        fmt::ptr(green.primary()), driver::id_of(green.primary()), fmt::ptr(green.context()), green_id,
        driver::describe(identified), fmt::ptr(first_answer), driver::describe(first), fmt::ptr(handle),
        driver::describe(asked));
    if (driver::find_function("cuGreenCtxStreamCreate", 12050) != nullptr) {
      ASSERT_NE(cuda().stream_get_contexts, nullptr) << answers;
      CUcontext shared = nullptr;
      CUgreenCtx_st* again = nullptr;
      const CUresult second = cuda().stream_get_contexts(green.stream(), &shared, &again);
      answers += support::format("; cuStreamGetCtx_v2 {} and {} ({})", fmt::ptr(shared), fmt::ptr(again),
                                 driver::describe(second));
      EXPECT_EQ(shared, green.primary());
    }
    std::cerr << answers << '\n';
    EXPECT_EQ(driver::base_of(green.context()), green.primary());
    EXPECT_EQ(driver::base_of(driver::context_of(green.stream())), green.primary());
    EXPECT_EQ(driver::context_of(green.plain()), green.primary());

    CUcontext own = nullptr;
    cuda().ctx_create(&own, nullptr, 0, 0, 0);
    EXPECT_EQ(driver::base_of(own), own);
    cuda().ctx_pop(&own);
  });
}

TEST_F(CudaGreenContextTest, CounterOrdersItsStreamWithOthers) {
  in_every_way([&](Green& green) { expect_order_both_ways(green, client.create_counter()); });
}

TEST_F(CudaGreenContextTest, TimedCounterOrdersItsStreamWithOthers) {
  in_every_way([&](Green& green) {
    const auto counter = client.create_counter({}, {.timing = true});
    expect_order_both_ways(green, counter);
    EXPECT_GT(counter.elapsed_time(Ticket{1}, Ticket{4}).count(), 0);
  });
}

TEST_F(CudaGreenContextTest, IpcEventOrdersItsStreamWithOthers) {
  in_every_way([&](Green& green) { expect_order_both_ways(green, client.create_event()); });
}

TEST_F(CudaGreenContextTest, RecordOnThePrimaryDefaultStreamFollowsOneOnItsStream) {
  in_every_way([&](Green& green) {
    const auto counter = client.create_counter();
    counter.synchronize(counter.record(green.stream()), kLongTimeout);
    green.hold(green.stream());
    const Ticket held = counter.record(green.stream());
    const Ticket next = [&] {
      const ContextScope scope(green.primary());
      return counter.record(nullptr);
    }();
    green.expect_held_up(green.stream());
    EXPECT_FALSE(counter.query(held));
    green.finish();
    counter.synchronize(next, kLongTimeout);
  });
}

TEST_F(CudaGreenContextTest, LocalEventsOfEveryOriginRecordOnItsStream) {
  in_every_way([](Green& green) {
    const Event lazy({.timing = true});
    lazy.record(green.stream());
    EXPECT_EQ(lazy.context(), green.primary());
    const Event eager(Device::ordinal(0), {.timing = true, .external = true});
    const Event interprocess(Device::ordinal(0), {.interprocess = true});
    EventPool pool;
    const PooledEvent pooled = pool.get(Device::ordinal(0));

    green.hold(green.stream());
    for (const Event* event : {&lazy, &eager, &interprocess, &*pooled}) event->record(green.stream());
    eager.block(green.plain());
    green.expect_held_up(green.plain());
    for (const Event* event : {&lazy, &eager, &interprocess, &*pooled}) EXPECT_FALSE(event->query());
    green.finish();

    green.hold(green.plain());
    eager.record(green.plain());
    eager.block(green.stream());
    green.expect_held_up(green.stream());
    green.finish();
    EXPECT_GT((eager - lazy).count(), 0);
  });
}

TEST_F(CudaGreenContextTest, PinnedBlockWaitsForItsStream) {
  in_every_way([](Green& green) {
    PinnedAllocator allocator;
    void* block = allocator.allocate(4096);
    green.hold(green.stream());
    allocator.record_stream(block, green.stream());
    {
      const ContextScope scope(green.primary());
      allocator.deallocate(block);
    }
    green.expect_held_up(green.stream());
    EXPECT_EQ(allocator.stats().pending_bytes, 4096);
    green.finish();
    wait_until("the block to be free", [&] { return allocator.stats().cached_bytes == 4096; });
  });
}

// Closing an event or a buffer relies on this wait.
TEST_F(CudaGreenContextTest, WaitForThePrimaryContextCoversItsStream) {
  in_every_way([](Green& green) {
    green.hold(green.stream());
    auto waited = std::async(std::launch::async, [] { driver::await_work_on(0); });
    EXPECT_EQ(waited.wait_for(300ms), std::future_status::timeout) << "cuMemHostUnregister did not wait";
    green.finish();
    waited.get();
  });
}

TEST_F(CudaGreenContextTest, WhatWasFirstUsedInItOutlastsIt) {
  in_every_way([&](Green& green) {
    const std::array shared{client.create_counter({}, {.timing = true}), client.create_event()};
    for (const SharedEvent& event : shared) event.record(green.stream());
    const Event local;
    local.record(green.stream());
    const auto pinned = client.create_buffer({}, 4096, host);
    pinned.pin();
    green.destroy();

    for (const SharedEvent& event : shared) event.synchronize(event.record(green.plain()), kLongTimeout);
    local.record(green.plain());
    local.synchronize(kLongTimeout);
    CUdeviceptr address = 0;
    cuda().host_get_device_pointer(&address, pinned.data(), 0);
  });
}

using SimulatedGreenContextTest = CudaGreenContextTest;

TEST_F(SimulatedGreenContextTest, PublishOutOfTurnOutlastsIt) {
  in_every_way([&](Green& green) {
    const auto channel = client.create_channel({}, 100, Device::ordinal(0), {.slots = 2});
    const auto producer = channel.producer();
    const auto consumer = channel.consumer();
    Slot first = producer.acquire(green.plain());
    Slot second = producer.acquire(green.stream());
    second.publish(green.stream(), 2);
    green.destroy();
    first.publish(green.plain(), 1);
    EXPECT_EQ(consumer.receive(green.plain(), kLongTimeout).size(), 1);
    EXPECT_EQ(consumer.receive(green.plain(), kLongTimeout).size(), 2);
  });
}

}  // namespace
}  // namespace cuev::test
