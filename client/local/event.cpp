#include <cuev/event.hpp>
#include <mutex>
#include <utility>

#include "client/gpu/gpu_context.hpp"
#include "client/local/native_event.hpp"
#include "client/trace/trace_callbacks.hpp"
#include "support/deadline.hpp"
#include "support/format.hpp"

namespace cuev {
namespace {

using detail::GpuContext;
using driver::loaded_cuda;

EventOptions checked(EventOptions options) {
  if (options.timing && options.interprocess) {
    throw InvalidArgument(
        "CUDA cannot time an interprocess event; use one event for timing and another for sharing");
  }
  return options;
}

// The driver refuses to capture an interprocess event in any other way.
bool captures_as_node(EventOptions options) { return options.external || options.interprocess; }

}  // namespace

struct Event::State {
  State(const GpuContext& home, const Event& owner, const IpcHandle* handle)
      : context(home),
        id(owner.id_),
        native(std::make_shared<detail::NativeEvent>(home, owner.options_, handle)),
        opened_from(handle != nullptr ? std::optional(*handle) : std::nullopt) {}

  // The handle, for something that may record it.
  CUevent lend() noexcept {
    if (!may_have_record()) in_use.store(true, std::memory_order_release);
    return event;
  }

  [[nodiscard]] bool may_have_record() const noexcept { return in_use.load(std::memory_order_acquire); }

  void trace(TraceAction action, std::optional<Stream> stream = {}) const noexcept {
    if (detail::is_tracing())
      detail::emit({.action = action, .event = id, .handle = event, .stream = stream});
  }

  // Checks the stream, and records in its context.
  void record_carefully(CUstream stream, bool as_node) const {
    CUcontext current = driver::context_of(stream);
    if (current == nullptr) current = context.get();
    const GpuContext& theirs = GpuContext::of(current);
    if (&theirs != &context) {
      throw InvalidArgument(
          support::format("cannot record the event: it belongs to {}, but the stream to {}; use an event for "
                          "each, and a new one after a device reset",
                          context.describe(), theirs.describe()));
    }
    const driver::ContextScope scope(current);
    const bool external = as_node && driver::is_capturing(stream);
    loaded_cuda().event_record_with_flags(event, stream,
                                          external ? CU_EVENT_RECORD_EXTERNAL : CU_EVENT_RECORD_DEFAULT);
  }

  // The driver makes the same check for nothing, so ours follows only its refusal.
  void record(CUstream stream, EventOptions options) {
    if (captures_as_node(options)) {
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
  const std::shared_ptr<detail::NativeEvent> native;
  CUevent const event = native->get();
  // Until this is set, whatever the driver remembers is from the event's last time out of a pool.
  std::atomic<bool> in_use{false};
  std::atomic<bool> recorded{false};
  std::mutex recording_once;
  const std::optional<IpcHandle> opened_from;  // the driver will not export an opened event
};

Event::Event() noexcept : id_(detail::next_event_id()) {}

Event::Event(EventOptions options) : options_(checked(options)), id_(detail::next_event_id()) {}

Event::Event(const Device& device, EventOptions options) : Event(options) {
  create_in(GpuContext::primary_of(device));
}

Event Event::from_ipc_handle(const Device& device, const IpcHandle& handle, EventOptions options) {
  options.interprocess = true;
  Event event(options);
  event.create_in(GpuContext::primary_of(device), &handle).lend();
  return event;
}

Event::Event(Event&& other) noexcept
    : options_(other.options_),
      id_(std::exchange(other.id_, detail::next_event_id())),
      state_(other.state_.exchange(nullptr)) {}

Event& Event::operator=(Event&& other) noexcept {
  if (this == &other) return *this;
  destroy();
  options_ = other.options_;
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
  auto fresh = std::make_unique<State>(context, *this, handle);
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
  state.record(stream.get(), options_);
  state.trace(TraceAction::record, stream);
}

// The lock keeps a thread that loses from returning before the winner has recorded.
void Event::record_once(Stream stream) const {
  State& state = created_for(stream);
  if (state.recorded) return;
  {
    const std::lock_guard lock(state.recording_once);
    if (state.recorded) return;
    state.record(stream.get(), options_);
  }
  state.trace(TraceAction::record, stream);
}

void Event::block(Stream stream) const {
  State* state = state_.load(std::memory_order_acquire);
  const bool has_record = state != nullptr && state->may_have_record();
  if (!has_record && !(captures_as_node(options_) && driver::started())) return;

  CUcontext context = driver::context_of(stream.get());
  if (context == nullptr && !has_record) return;
  const driver::ContextScope scope(context != nullptr ? context : state->context.get());
  // A node waits for whatever has been recorded by the time of each replay, so it needs no record now.
  const bool as_node = captures_as_node(options_) && driver::is_capturing(stream.get());
  if (!has_record && !as_node) return;
  State& awaited = created_for(stream);
  loaded_cuda().stream_wait_event(stream.get(), awaited.event,
                                  as_node ? CU_EVENT_WAIT_EXTERNAL : CU_EVENT_WAIT_DEFAULT);
  awaited.trace(TraceAction::wait, stream);
}

bool Event::query() const {
  const State* state = state_.load(std::memory_order_acquire);
  return state == nullptr || !state->may_have_record() || state->native->query();
}

void Event::synchronize(Timeout timeout) const {
  const State* state = state_.load(std::memory_order_acquire);
  if (state == nullptr || !state->may_have_record()) return;
  if (!state->native->wait(timeout)) {
    throw TimeoutError(support::format(
        "timed out after {:g} s waiting for an event of {}: its stream has not reached it; allow longer",
        support::seconds(timeout.duration()), state->context.describe()));
  }
  state->trace(TraceAction::synchronize);
}

Elapsed Event::elapsed_time(const Event& end) const {
  constexpr const char* cannot = "cannot measure the time between two events: ";
  const auto which = [](bool of_start, bool of_end) {
    return of_start == of_end ? "both" : of_start ? "the start" : "the end";
  };
  if (!options_.timing || !end.options_.timing) {
    throw TimingDisabled(support::format("{}timing is off for {}; enable timing when creating both", cannot,
                                         which(!options_.timing, !end.options_.timing)));
  }
  const State* from = state_;
  const State* to = end.state_;
  const auto unrecorded = [&](const auto& has_none) {
    return NotRecorded(support::format("{}there is no record of {}; record both first", cannot,
                                       which(has_none(from), has_none(to))));
  };
  const auto is_unused = [](const State* state) { return state == nullptr || !state->may_have_record(); };
  if (is_unused(from) || is_unused(to)) throw unrecorded(is_unused);
  if (&from->context != &to->context) {
    throw InvalidArgument(
        support::format("{}the start belongs to {}, but the end to {}; record both in one context", cannot,
                        from->context.describe(), to->context.describe()));
  }

  const driver::ContextScope scope(from->context.get());
  const driver::RelaxedCaptureScope relaxed;
  float milliseconds = 0;
  const CUresult result = loaded_cuda().event_elapsed.unchecked(&milliseconds, from->event, to->event);
  if (result == CUDA_ERROR_INVALID_HANDLE)
    throw unrecorded([](const State* state) { return !state->recorded; });
  if (result == CUDA_ERROR_NOT_READY)
    throw NotComplete(support::format("{}a record has not completed; synchronize both first", cannot));
  loaded_cuda().event_elapsed.check(result);
  return Elapsed(milliseconds);
}

IpcHandle Event::ipc_handle() const {
  if (!options_.interprocess) {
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
