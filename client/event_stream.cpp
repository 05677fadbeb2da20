// What streams do with an event: record and block.
#include <bit>

#include <fmt/format.h>
#include "client/event_hold.hpp"
#include "driver/gpus.hpp"
#include "support/text.hpp"

namespace cuev::detail {

using driver::cuda;

namespace {

constexpr std::chrono::seconds kExporterNotice{2};

void raise_to(std::atomic<std::uint64_t>& highest, std::uint64_t value) {
  std::uint64_t known = highest.load(std::memory_order_relaxed);
  while (known < value && !highest.compare_exchange_weak(known, value)) {
  }
}

}  // namespace

// Checks a stream, and makes its context current for the length of a call.
class EventHold::StreamScope {
 public:
  StreamScope(const EventHold& hold, CUstream stream) try
      : context_(find_context(hold, stream)), current_(context_) {
    refuse_capture(stream);
    view_ = &hold.session().views().of(context_);
  } catch (const Error&) {
    rethrow_with("cannot use the stream with " + hold.describe());
  }

  [[nodiscard]] ContextView& view() const { return *view_; }

  // Whether the stream's context is the one that an `ipc` event on `gpu` is opened in.
  [[nodiscard]] bool is_home_of(const std::string& gpu) const {
    return view_->is_primary() && view_->gpu() == gpu;
  }

 private:
  CUcontext find_context(const EventHold& hold, CUstream stream) {
    if (CUcontext context = driver::context_of(stream)) return context;
    if (hold.is_ipc()) return retained_.emplace(driver::find_gpu(hold.granted().gpu)).get();
    throw InvalidArgument(
        "this thread has no CUDA context, and so no default stream; call cudaSetDevice, pass a stream, or "
        "record from the host");
  }

  static void refuse_capture(CUstream stream) {
    if (!driver::is_capturing(stream)) return;
    throw InvalidArgument(
        "it is capturing a graph, and a replay cannot be numbered; open an ipc event's ipc_handle() with "
        "Event's from_ipc_handle, and capture that instead");
  }

  std::optional<driver::PrimaryContext> retained_;
  CUcontext context_;
  driver::ContextScope current_;
  ContextView* view_ = nullptr;
};

// An `ipc` event's handle, reopened in its GPU's primary context.
class EventHold::Import {
 public:
  Import(const StreamScope& scope, const IpcHandle& handle)
      : context_(scope.view().context()), context_id_(scope.view().context_id()) {
    const driver::ContextScope home(context_);  // the stream's may be a green one
    const driver::RelaxedCaptureScope relaxed;
    cuda().ipc_open_event_handle(&event_, handle);
  }
  Import(const Import&) = delete;
  Import& operator=(const Import&) = delete;
  ~Import() {
    if (event_ == nullptr) return;
    driver::clean_up_in(context_, context_id_,
                        [&](const driver::Api& api) { api.event_destroy.unchecked(event_); });
  }

  [[nodiscard]] CUevent event() const { return event_; }
  [[nodiscard]] std::uint64_t context_id() const { return context_id_; }
  void leave_to_the_context() { event_ = nullptr; }

 private:
  CUcontext context_;
  std::uint64_t context_id_;
  CUevent event_ = nullptr;
};

// The daemon hears of an exporter's end a moment after its handles stop opening.
bool EventHold::is_losing_its_handle() const {
  for (Pacer pacer(kExporterNotice, WaitPolicy::sleep); state_.has_handle() && !state_.broken();
       pacer.nap()) {
    if (session().lost() || session().link().has_hung_up()) throw_daemon_lost();
    if (!pacer.advance()) return false;
  }
  return true;
}

CUevent EventHold::imported_event(const StreamScope& scope) {
  if (!state_.has_handle()) return nullptr;
  const std::lock_guard lock(importing_);
  if (!import_ || import_->context_id() != scope.view().context_id()) {
    try {
      import_ = std::make_shared<Import>(scope, handle_);
    } catch (const CudaError& error) {
      if (is_losing_its_handle()) return nullptr;
      throw CudaError(
          fmt::format("cannot reopen the handle of {}: {}; an ipc event needs the /dev/shm of the cuevd that "
                      "made it, so share that with this container (docker run --ipc=host), or use a counter",
                      describe(), error.what()),
          error.code());
    }
  }
  return import_->event();
}

// No call is running, so nothing else touches the import.
void EventHold::release_gpu_resources() {
  stream_waits_.retire();
  session().sentry().forget(*this);
  // The driver can hang on a destroyed event whose record never completes.
  if (import_ && state_.broken()) import_->leave_to_the_context();
  Process::get().janitor().dispose(std::move(import_), Janitor::kNoContext);
  if (stamps_) stamps_->put_away_pens();
}

void EventHold::require_home(const StreamScope& scope) const {
  if (!is_ipc() || scope.is_home_of(granted().gpu)) return;
  const std::string& gpu = scope.view().gpu();
  throw InvalidArgument(fmt::format(
      "{} is on {}, but the stream is {}{}; record on a stream of the event's GPU, or use a counter",
      describe(), granted().gpu, gpu == granted().gpu ? "not of the primary context of " : "on ", gpu));
}

void EventHold::check_stream(CUstream stream) const { const StreamScope scope(*this, stream); }

void EventHold::check_can_record(CUstream stream) const { require_home(StreamScope(*this, stream)); }

void EventHold::wait_on_word(CUstream stream, const ContextView& view, std::uint64_t ticket) {
  cuda().stream_wait_value(stream, view.completed_word(granted().slot), state_.word_for(ticket),
                           CU_STREAM_WAIT_VALUE_GEQ);
  raise_to(highest_queued_wait_, ticket);
}

bool EventHold::has_stuck_a_stream() const {
  const proto::Progress progress = state_.observe();
  const ContextView* view = waits_queued_in_;
  return progress.health == proto::Health::broken && highest_ipc_wait_ > progress.completed &&
         view != nullptr && view->has_queued_wait(id());
}

std::uint64_t EventHold::record(CUstream stream, Pacer pacer) {
  const Call call(*this);
  Span span(audience_, Span::Kind::record, "record", 0);
  try {
    return span.succeed(queue_record(stream, pacer));
  } catch (const CudaError& error) {
    if (driver::is_sticky(error.code()) && holder_.recorder != 0) break_for(proto::BreakReason::lost_context);
    throw;
  }
}

std::uint64_t EventHold::queue_record(CUstream stream, Pacer& pacer) {
  require_daemon_if_ipc();
  const StreamScope scope(*this, stream);
  ContextView& view = scope.view();
  require_home(scope);
  CUevent event = is_ipc() ? imported_event(scope) : nullptr;
  unsigned long long stream_id = 0;
  cuda().stream_get_id(stream, &stream_id);
  const CUdeviceptr word = view.completed_word(granted().slot);
  const StampBook::Pen* pen = stamps_ ? &stamps_->pen_for(view) : nullptr;

  const Ownership ownership(*this, pacer);
  if (recorder_.trail_view != &view) {
    recorder_.trail = &session().sentry().follow(*this, view);
    recorder_.trail_view = &view;
  }
  const std::uint64_t previous = state_.issued();
  const std::uint64_t ticket = previous + 1;
  const std::uint64_t own_previous = holder_.last_ticket.load(std::memory_order_relaxed);
  const bool follows_on_same_stream = own_previous == previous && recorder_.view == &view &&
                                      recorder_.stream_id == stream_id && stream != CU_STREAM_PER_THREAD;
  last_record_order_.store(UINT64_MAX, std::memory_order_relaxed);
  holder_.last_ticket = ticket;
  try {
    check_not_tainted();
    const std::uint64_t completed = follows_on_same_stream ? previous : state_.observe().completed;
    if (completed < previous) {
      // The driver would make the stream wait for another's record anyway, and for good if that one dies.
      if (event != nullptr && own_previous != previous)
        queue_gated_wait(stream, view, event, previous, completed);
      wait_on_word(stream, view, previous);
    }
    if (pen != nullptr) stamps_->stamp_on(stream, *pen, ticket);
    if (event != nullptr) cuda().event_record(event, stream);
    cuda().stream_write_value(stream, word, state_.word_for(ticket), CU_STREAM_WRITE_VALUE_DEFAULT);
  } catch (const Error&) {
    holder_.last_ticket = own_previous;
    rethrow_with("cannot record " + describe());
  }
  last_record_order_.store(wait_order.load(), std::memory_order_release);
  recorder_.trail->store(ticket, std::memory_order_release);
  recorder_.view = &view;
  recorder_.stream_id = stream_id;
  state_.issue(ticket);
  view.watch_for_fault(stream);
  return ticket;
}

void EventHold::defer_record() {
  ++deferred_;
  check_not_tainted();
}

void EventHold::note_blocked_on(std::uint64_t ticket) const {
  if (ticket <= holder_.blocked_on.load(std::memory_order_relaxed)) return;
  holder_.blocked_since.store(proto::moment(support::Clock::now()), std::memory_order_relaxed);
  holder_.blocked_on.store(ticket, std::memory_order_release);
}

void EventHold::block(CUstream stream, std::uint64_t wanted, Pacer pacer) {
  const Call call(*this);
  Span span(audience_, Span::Kind::wait, "block", wanted);
  if (queue_wait(stream, wanted, pacer)) note_blocked_on(wanted);
  span.succeed();
}

void EventHold::order_after(CUstream stream, std::uint64_t ticket) {
  const Call call(*this);
  Span span(audience_, Span::Kind::wait, "block", ticket);
  const StreamScope scope(*this, stream);
  if (const proto::Progress progress = observe();
      progress.completed < ticket && progress.health != proto::Health::broken) {
    wait_on_word(stream, scope.view(), ticket);
    note_blocked_on(ticket);
  }
  span.succeed();
}

void EventHold::have_waits_monitored() {
  if (is_monitored_) return;
  Process::get().wait_monitor().watch(shared_from_this());
  is_monitored_ = true;
}

// Returns false if there was nothing left to wait for.
bool EventHold::queue_wait(CUstream stream, std::uint64_t wanted, Pacer& pacer) {
  require_daemon_if_ipc();
  const StreamScope scope(*this, stream);
  // Opening the handle for a stream of any other context would create one that the process has no use for.
  // The completed word gives the same order.
  CUevent event = is_ipc() && scope.is_home_of(granted().gpu) ? imported_event(scope) : nullptr;

  have_waits_monitored();  // now, so that no later call allocates
  const std::uint64_t completed = wait(wanted, Stage::issued, pacer);
  if (completed >= wanted) return false;
  require_daemon_if_ipc();
  if (event != nullptr && !state_.has_handle()) event = nullptr;
  try {
    return queue_gated_wait(stream, scope.view(), event, wanted, completed);
  } catch (const Error&) {
    rethrow_with("cannot block on " + describe());
  }
}

bool EventHold::queue_gated_wait(CUstream stream, ContextView& view, CUevent event, std::uint64_t ticket,
                                 std::uint64_t completed) {
  if (!session().table().layout().has_gates) {
    throw InvalidArgument(fmt::format(
        "the daemon at {} is too old to hold work back when a recorder dies; upgrade it, and restart it",
        support::quote(session().socket())));
  }
  have_waits_monitored();
  const GateWait gate{holder(), stream_waits_.note(ticket, completed, view)};
  if (state_.broken() && look(ticket, Stage::completed)) return false;
  if (event == nullptr) {
    view.wait_for_word(stream, granted().slot, state_.word_for(ticket), gate);
    raise_to(highest_queued_wait_, ticket);
    return true;
  }
  if (waits_queued_in_ != &view) session().sentry().follow(*this, view);
  waits_queued_in_ = &view;
  if (!view.wait_for_event(stream, event, id(), gate))
    throw LimitExceeded("too many waits for ipc events are queued in this context; let its streams catch up");
  // The driver waits for the newest record, which may be one that has no ticket yet.
  const std::uint64_t unnumbered = state_.is_owned() ? 1 : 0;
  raise_to(highest_ipc_wait_, state_.issued() + unnumbered);
  return true;
}

}  // namespace cuev::detail
