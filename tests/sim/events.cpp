#include <thread>

#include "support/never_destroyed.hpp"
#include "tests/sim/sim.hpp"

namespace sim {
namespace {

using Kind = Operation::Kind;

// A ring, so that a record allocates nothing.
Timestamp& stamp_of(std::uint64_t number) {
  static std::array<Timestamp, 1 << 18> stamps;
  return stamps.at(number % stamps.size());
}

// The wait for the event's latest record.
Operation wait_for(CUevent event) {
  if (event->place != nullptr) {
    return {.kind = Kind::wait, .target = &event->place->completed, .value = event->place->recorded};
  }
  const std::uint64_t number = event->latest_stamp;
  return {.kind = Kind::wait, .target = &stamp_of(number).number, .value = number};
}

bool has_passed(const Operation& wait) {
  return *static_cast<std::atomic<std::uint64_t>*>(wait.target) >= wait.value;
}

void queue_wait(CUevent event, CUstream stream) { stream->push(wait_for(event)); }

void queue_record(CUevent event, CUstream stream) {
  if (event->place != nullptr) {
    return stream->push(
        {.kind = Kind::complete, .target = &event->place->completed, .value = ++event->place->recorded});
  }
  const std::uint64_t number = next_id();
  event->latest_stamp = number;
  stream->push({.kind = Kind::stamp, .target = &stamp_of(number), .value = number});
}

// In a capture, only an external record or wait becomes a step of the graph.
CUresult submit(void (*queue)(CUevent, CUstream), CUevent event, CUstream stream, bool external) {
  CUgraph graph = stream->capturing;
  SIM_REQUIRE(graph != nullptr || !external, CUDA_ERROR_ILLEGAL_STATE);
  SIM_REQUIRE(graph == nullptr || external || event->place == nullptr, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  if (graph == nullptr) queue(event, stream);
  if (external) graph->steps.emplace_back([=](CUstream replaying) { queue(event, replaying); });
  return CUDA_SUCCESS;
}

}  // namespace

CUresult event_create(CUevent* event, unsigned flags) {
  SIM_REQUIRE_CONTEXT();
  EventPlace* place = nullptr;
  if ((flags & CU_EVENT_INTERPROCESS) != 0) {
    SIM_REQUIRE((flags & CU_EVENT_DISABLE_TIMING) != 0, CUDA_ERROR_INVALID_VALUE);
    place = take_place(current());
    SIM_REQUIRE(place != nullptr, CUDA_ERROR_OUT_OF_MEMORY);
  }
  *event = new CUevent_st{current(), flags, place};
  cuev::support::leak_on_purpose(*event);  // one that is never destroyed goes with its context
  return CUDA_SUCCESS;
}

CUresult event_destroy(CUevent event) {
  SIM_REQUIRE_STARTED();
  if (event->place != nullptr && !event->imported) give_back(event->context, event->place);
  delete event;
  return CUDA_SUCCESS;
}

CUresult event_record_with_flags(CUevent event, CUstream stream, unsigned flags) {
  SIM_REQUIRE_CONTEXT();
  SIM_REQUIRE_STREAM(stream);
  SIM_REQUIRE(!is_gone(event->green), CUDA_ERROR_CONTEXT_IS_DESTROYED);
  SIM_REQUIRE(resolve(stream)->context == event->context, CUDA_ERROR_INVALID_HANDLE);
  return submit(queue_record, event, resolve(stream), flags == CU_EVENT_RECORD_EXTERNAL);
}

CUresult event_record(CUevent event, CUstream stream) { return event_record_with_flags(event, stream, 0); }

CUresult stream_wait_event(CUstream stream, CUevent event, unsigned flags) {
  SIM_REQUIRE_CONTEXT();
  SIM_REQUIRE_STREAM(stream);
  return submit(queue_wait, event, resolve(stream), flags == CU_EVENT_WAIT_EXTERNAL);
}

// Like the driver, it answers even in a forked child.
CUresult event_query(CUevent event) {
  SIM_REQUIRE_NO_CAPTURE();
  return has_passed(wait_for(event)) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult event_synchronize(CUevent event) {
  SIM_REQUIRE_STARTED();
  SIM_REQUIRE_NO_CAPTURE();
  for (const Operation wait = wait_for(event); !has_passed(wait);) {
    if ((event->flags & CU_EVENT_BLOCKING_SYNC) != 0)
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
    std::this_thread::yield();
  }
  return CUDA_SUCCESS;
}

CUresult event_elapsed(float* milliseconds, CUevent start, CUevent end) {
  SIM_REQUIRE_STARTED();
  SIM_REQUIRE(((start->flags | end->flags) & CU_EVENT_DISABLE_TIMING) == 0, CUDA_ERROR_INVALID_HANDLE);
  SIM_REQUIRE(start->latest_stamp != 0 && end->latest_stamp != 0, CUDA_ERROR_INVALID_HANDLE);
  SIM_REQUIRE(has_passed(wait_for(start)) && has_passed(wait_for(end)), CUDA_ERROR_NOT_READY);
  const auto length = stamp_of(end->latest_stamp).time - stamp_of(start->latest_stamp).time;
  *milliseconds = std::chrono::duration<float, std::milli>(length).count();
  return CUDA_SUCCESS;
}

}  // namespace sim
