#include "bench/local_costs.hpp"

#include "driver/work_stream.hpp"

namespace cuev::bench {
namespace {

using driver::cuda;

// Few enough that a stream's queue never fills.
constexpr int kCalls = 500;

// Takes turns, so that both see the same machine. `settle` runs between samples, off the clock.
template <class Ours, class Theirs, class Settle>
Comparison compare(Ours ours, Theirs theirs, Settle settle, int their_calls = kCalls) {
  std::vector<double> our_times;
  std::vector<double> their_times;
  for (int sample = 0; sample < samples(300); ++sample) {
    our_times.push_back(nanoseconds_per_call(kCalls, ours));
    settle();
    their_times.push_back(nanoseconds_per_call(their_calls, theirs));
    settle();
  }
  return {summarise(our_times), summarise(their_times)};
}

Comparison compare_records(const driver::WorkStream& stream, bool timing) {
  const Event event({.timing = timing});
  const auto record = cuda().event_record;
  CUevent raw = create_raw_event(timing ? CU_EVENT_DEFAULT : CU_EVENT_DISABLE_TIMING);
  return compare([&] { event.record(stream.get()); }, [&] { record(raw, stream.get()); },
                 [&] { stream.synchronize(); });
}

Comparison compare_queries(const driver::WorkStream& stream) {
  const Event event;
  const auto query = cuda().event_query;
  CUevent raw = create_raw_event(CU_EVENT_DISABLE_TIMING);
  event.record(stream.get());
  cuda().event_record(raw, stream.get());
  stream.synchronize();
  return compare([&] { require_complete(event.query()); }, [&] { query(raw); }, [] {});
}

Comparison compare_pool() {
  EventPool pool;
  const Device gpu = Device::current();
  const auto& api = cuda();
  const auto create_and_destroy = [&] {
    CUevent event = nullptr;
    api.event_create(&event, CU_EVENT_DISABLE_TIMING);
    api.event_destroy(event);
  };
  return compare([&] { pool.get(gpu).reset(); }, create_and_destroy, [] {});
}

// The allocator's own block stays pinned throughout, which lets the driver put small blocks beside it.
Comparison compare_pinned(std::size_t bytes) {
  PinnedAllocator allocator;
  const auto pin_and_free = [&] {
    void* memory = nullptr;
    cuda().host_alloc(&memory, bytes, 0);
    cuda().host_free(memory);
  };
  return compare([&] { allocator.deallocate(allocator.allocate(bytes)); }, pin_and_free, [] {}, 4);
}

}  // namespace

LocalCosts measure_local_costs() {
  return in_fresh_process([] {
    const driver::WorkStream stream(first_gpu());
    return LocalCosts{compare_records(stream, false), compare_records(stream, true),
                      compare_queries(stream),        compare_pool(),
                      compare_pinned(4 << 20),        compare_pinned(4 << 10)};
  });
}

}  // namespace cuev::bench
