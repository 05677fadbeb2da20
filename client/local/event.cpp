#include <cuev/event.hpp>
#include <mutex>
#include <utility>

#include "client/interrupts.hpp"
#include "client/local/gpu_context.hpp"
#include "client/pacer.hpp"
#include "client/process.hpp"
#include "client/tracing.hpp"
#include "driver/gpus.hpp"
#include "support/text.hpp"

namespace cuev {
namespace {

using detail::GpuContext;
using driver::loaded_cuda;
using support::concat;

EventFlags checked(EventFlags flags) {
  if (flags.timing && flags.interprocess) {
    throw InvalidArgument(
        "CUDA cannot time an interprocess event; use one event for timing and another for sharing");
  }
  return flags;
}

unsigned driver_flags(EventFlags flags) {
  unsigned bits = CU_EVENT_DEFAULT;
  if (!flags.timing) bits |= CU_EVENT_DISABLE_TIMING;
  if (flags.blocking) bits |= CU_EVENT_BLOCKING_SYNC;
  if (flags.interprocess) bits |= CU_EVENT_INTERPROCESS;
  return bits;
}

// The driver refuses to capture an interprocess event in any other way.
bool captures_as_node(EventFlags flags) { return flags.external || flags.interprocess; }

CUevent create_event(EventFlags flags) {
  if (flags.interprocess) driver::require(driver::current_device(), driver::Capability::interprocess_events);
  CUevent event = nullptr;
  const CUresult result = loaded_cuda().event_create.unchecked(&event, driver_flags(flags));
  if (result == CUDA_ERROR_OUT_OF_MEMORY && flags.interprocess) {
    throw LimitExceeded(
        "the driver has no room for another interprocess event; destroy some, or use counters");
  }
  loaded_cuda().event_create.check(result);
  return event;
}

CUevent open_event(const IpcHandle& handle) {
  CUevent event = nullptr;
  const CUresult result = loaded_cuda().ipc_open_event_handle.unchecked(&event, handle);
  if (result == CUDA_SUCCESS) return event;
  if (result == CUDA_ERROR_INVALID_CONTEXT) {
    throw InvalidArgument(
        "cannot open the handle: this process made it, and CUDA opens a handle only in other processes; use "
        "the "
        "original event");
  }
  throw CudaError(
      concat("cannot open the handle: ", driver::describe(result),
             "; its event must still exist, on that GPU, in a process of this user that shares /dev/shm"),
      result);
}

}  // namespace

struct Event::State {
  State(const GpuContext& home, std::uint64_t event_id) : context(home), id(event_id) {}
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() {
    if (event == nullptr) return;
    driver::clean_up_in(context.get(), context.id(),
                        [&](const driver::Api& api) { api.event_destroy.unchecked(event); });
  }

  // The handle, for something that may record it.
  CUevent lend() noexcept {
    if (!may_have_record()) in_use.store(true, std::memory_order_release);
    return event;
  }

  [[nodiscard]] bool may_have_record() const noexcept { return in_use.load(std::memory_order_acquire); }

  // The driver refuses most calls in a forked child, but answers a query, which nothing then vouches for.
  void refuse_if_inherited() const {
    if (depth != detail::fork_depth.load(std::memory_order_relaxed))
      driver::throw_error(CUDA_ERROR_NOT_INITIALIZED, "");
  }

  void trace(TraceAction action, std::optional<Stream> stream = {}) const noexcept {
    if (detail::is_tracing())
      detail::emit({.action = action, .event = id, .handle = event, .stream = stream});
  }

  // Checks the stream, and records in its context.
  void record_carefully(CUstream stream, bool as_node) const {
    const GpuContext& theirs = GpuContext::of_stream(stream, &context);
    if (&theirs != &context) {
      throw InvalidArgument(concat("cannot record the event: it belongs to ", context.describe(),
                                   ", but the stream to ", theirs.describe(),
                                   "; use an event for each, and a new one after a device reset"));
    }
    const driver::ContextScope scope(context.get());
    const bool external = as_node && driver::is_capturing(stream);
    loaded_cuda().event_record_with_flags(event, stream,
                                          external ? CU_EVENT_RECORD_EXTERNAL : CU_EVENT_RECORD_DEFAULT);
  }

  // The driver makes the same check for nothing, so ours follows only its refusal.
  void record(CUstream stream, EventFlags flags) {
    if (captures_as_node(flags)) {
      record_carefully(stream, true);
    } else if (const CUresult result = loaded_cuda().event_record.unchecked(event, stream);
               result != CUDA_SUCCESS) {
      const bool wrong_context = result == CUDA_ERROR_INVALID_HANDLE || result == CUDA_ERROR_INVALID_CONTEXT;
      if (!wrong_context) loaded_cuda().event_record.check(result);
      record_carefully(stream, false);
    }
    lend();
    recorded.store(true, std::memory_order_release);
  }

  const GpuContext& context;
  const std::uint64_t id;
  const std::uint32_t depth = detail::fork_depth;
  CUevent event = nullptr;
  // Until this is set, whatever the driver remembers is from the event's last time out of a pool.
  std::atomic<bool> in_use{false};
  std::atomic<bool> recorded{false};
  std::mutex recording_once;
  std::optional<IpcHandle> opened_from;  // the driver will not export an opened event
};

Event::Event() noexcept : id_(detail::next_event_id()) {}

Event::Event(EventFlags flags) : flags_(checked(flags)), id_(detail::next_event_id()) {}

Event::Event(const Device& device, EventFlags flags) : Event(flags) {
  create_in(GpuContext::primary_of(device));
}

Event Event::from_ipc_handle(const Device& device, const IpcHandle& handle, EventFlags flags) {
  flags.interprocess = true;
  Event event(flags);
  event.create_in(GpuContext::primary_of(device), &handle).lend();
  return event;
}

Event::Event(Event&& other) noexcept
    : flags_(other.flags_),
      id_(std::exchange(other.id_, detail::next_event_id())),
      state_(other.state_.exchange(nullptr)) {}

Event& Event::operator=(Event&& other) noexcept {
  if (this == &other) return *this;
  destroy();
  flags_ = other.flags_;
  id_ = std::exchange(other.id_, detail::next_event_id());
  state_ = other.state_.exchange(nullptr);
  return *this;
}

Event::~Event() { destroy(); }

void Event::destroy() noexcept {
  const std::unique_ptr<State> state(state_.load());
  if (state) state->trace(TraceAction::destroy);
}

// Of threads that get here together, all but one throw their event away.
Event::State& Event::create_in(const GpuContext& context, const IpcHandle* handle) const {
  auto fresh = std::make_unique<State>(context, id_);
  {
    const driver::ContextScope scope(context.get());
    const driver::RelaxedCaptureScope relaxed;
    fresh->event = handle != nullptr ? open_event(*handle) : create_event(flags_);
  }
  if (handle != nullptr) fresh->opened_from = *handle;
  if (State* winner = nullptr; !state_.compare_exchange_strong(winner, fresh.get())) return *winner;
  fresh->trace(TraceAction::create);
  return *fresh.release();
}

Event::State& Event::created_for(Stream stream) const {
  State* state = state_.load(std::memory_order_acquire);
  return state != nullptr ? *state : create_in(GpuContext::of_stream(stream.get()));
}

void Event::forget_records() const noexcept {
  State& state = *state_.load(std::memory_order_relaxed);
  state.in_use.store(false, std::memory_order_relaxed);
  state.recorded.store(false, std::memory_order_relaxed);
}

void Event::record(Stream stream) const {
  State& state = created_for(stream);
  state.record(stream.get(), flags_);
  state.trace(TraceAction::record, stream);
}

// The lock keeps a thread that loses from returning before the winner has recorded.
void Event::record_once(Stream stream) const {
  State& state = created_for(stream);
  if (state.recorded) return;
  {
    const std::lock_guard lock(state.recording_once);
    if (state.recorded) return;
    state.record(stream.get(), flags_);
  }
  state.trace(TraceAction::record, stream);
}

void Event::block(Stream stream) const {
  State* state = state_.load(std::memory_order_acquire);
  const bool has_record = state != nullptr && state->may_have_record();
  if (!has_record && !(captures_as_node(flags_) && driver::started())) return;

  CUcontext context = driver::context_of(stream.get());
  if (context == nullptr && !has_record) return;
  const driver::ContextScope scope(context != nullptr ? context : state->context.get());
  // A node waits for whatever has been recorded by the time of each replay, so it needs no record now.
  const bool as_node = captures_as_node(flags_) && driver::is_capturing(stream.get());
  if (!has_record && !as_node) return;
  State& awaited = created_for(stream);
  loaded_cuda().stream_wait_event(stream.get(), awaited.event,
                                  as_node ? CU_EVENT_WAIT_EXTERNAL : CU_EVENT_WAIT_DEFAULT);
  awaited.trace(TraceAction::wait, stream);
}

bool Event::query() const {
  const State* state = state_.load(std::memory_order_acquire);
  if (state == nullptr || !state->may_have_record()) return true;
  state->refuse_if_inherited();
  const CUresult result = loaded_cuda().event_query.unchecked(state->event);
  if (result == CUDA_SUCCESS) return true;
  if (result != CUDA_ERROR_NOT_READY) loaded_cuda().event_query.check(result);
  return false;
}

void Event::synchronize(Timeout timeout) const {
  const State* state = state_.load(std::memory_order_acquire);
  if (state == nullptr || !state->may_have_record()) return;
  state->refuse_if_inherited();
  // The driver's wait cannot be given up, and on an interprocess event it spins even when told to block.
  const bool endless = timeout.duration() == Timeout{}.duration() && !detail::Interrupts::wanted();
  if (endless && !(flags_.blocking && flags_.interprocess)) {
    loaded_cuda().event_synchronize(state->event);
  } else {
    for (detail::Pacer pacer(timeout, WaitPolicy::sleep); !query();) {
      if (!pacer.advance() && !query()) {
        throw TimeoutError(concat("timed out after ", support::seconds(timeout.duration()),
                                  " s waiting for an event of ", state->context.describe(),
                                  ": its stream has not reached it; allow longer"));
      }
      if (flags_.blocking) pacer.nap();
      detail::relax_cpu();
    }
  }
  state->trace(TraceAction::synchronize);
}

Elapsed Event::elapsed_time(const Event& end) const {
  constexpr const char* cannot = "cannot measure the time between two events: ";
  const auto which = [](bool of_start, bool of_end) {
    return of_start == of_end ? "both" : of_start ? "the start" : "the end";
  };
  if (!flags_.timing || !end.flags_.timing) {
    throw TimingDisabled(concat(cannot, "timing is off for ", which(!flags_.timing, !end.flags_.timing),
                                "; enable timing when creating both"));
  }
  const State* from = state_;
  const State* to = end.state_;
  const auto unrecorded = [&](const auto& has_none) {
    return NotRecorded(
        concat(cannot, "there is no record of ", which(has_none(from), has_none(to)), "; record both first"));
  };
  const auto is_unused = [](const State* state) { return state == nullptr || !state->may_have_record(); };
  if (is_unused(from) || is_unused(to)) throw unrecorded(is_unused);
  if (&from->context != &to->context) {
    throw InvalidArgument(concat(cannot, "the start belongs to ", from->context.describe(),
                                 ", but the end to ", to->context.describe(),
                                 "; record both in one context"));
  }

  const driver::ContextScope scope(from->context.get());
  float milliseconds = 0;
  const CUresult result = loaded_cuda().event_elapsed.unchecked(&milliseconds, from->event, to->event);
  if (result == CUDA_ERROR_INVALID_HANDLE)
    throw unrecorded([](const State* state) { return !state->recorded; });
  if (result == CUDA_ERROR_NOT_READY)
    throw NotComplete(concat(cannot, "a record has not completed; synchronize both first"));
  loaded_cuda().event_elapsed.check(result);
  return Elapsed(milliseconds);
}

IpcHandle Event::ipc_handle() const {
  if (!flags_.interprocess) {
    throw InvalidArgument("the event has no handle for other processes; create it with interprocess set");
  }
  State& state = created_for({});
  if (state.opened_from) return *state.opened_from;
  const driver::ContextScope scope(state.context.get());
  const driver::RelaxedCaptureScope relaxed;
  CUipcEventHandle handle{};
  loaded_cuda().ipc_get_event_handle(&handle, state.lend());
  return handle;
}

CUevent_st* Event::get() const noexcept {
  State* state = state_.load(std::memory_order_acquire);
  return state != nullptr ? state->lend() : nullptr;
}

std::optional<Device> Event::device() const {
  const State* state = state_;
  return state != nullptr ? std::optional(state->context.device()) : std::nullopt;
}

CUctx_st* Event::context() const noexcept {
  const State* state = state_;
  return state != nullptr ? state->context.get() : nullptr;
}

}  // namespace cuev
