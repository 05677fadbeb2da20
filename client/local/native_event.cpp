#include "client/local/native_event.hpp"

#include "client/base/background_thread.hpp"
#include "client/base/cpu_relax.hpp"
#include "client/wait/backoff.hpp"
#include "client/wait/interrupts.hpp"
#include "driver/gpus.hpp"
#include "support/format.hpp"

namespace cuev::detail {
namespace {

using namespace std::chrono_literals;
using driver::loaded_cuda;

// A shorter wait is not worth a thread.
constexpr auto kPollingAlone = 10ms;
constexpr auto kLongestFollow = 1ms;

unsigned driver_flags(EventOptions options) {
  unsigned bits = CU_EVENT_DEFAULT;
  if (!options.timing) bits |= CU_EVENT_DISABLE_TIMING;
  if (options.blocking) bits |= CU_EVENT_BLOCKING_SYNC;
  if (options.interprocess) bits |= CU_EVENT_INTERPROCESS;
  return bits;
}

CUevent create_event(EventOptions options) {
  if (options.interprocess)
    driver::require(driver::current_device(), driver::Capability::interprocess_events);
  CUevent event = nullptr;
  const CUresult result = loaded_cuda().event_create.unchecked(&event, driver_flags(options));
  if (result == CUDA_ERROR_OUT_OF_MEMORY && options.interprocess) {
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
        "the original event");
  }
  throw CudaError(support::format("cannot open the handle: {}; its event must still exist, on that GPU, in a "
                                  "process of this user that shares /dev/shm",
                                  driver::describe(result)),
                  result);
}

}  // namespace

NativeEvent::NativeEvent(const GpuContext& context, EventOptions options, const IpcHandle* handle)
    : context_(context), options_(options) {
  const driver::ContextScope scope(context.get());
  const driver::RelaxedCaptureScope relaxed;
  event_ = handle != nullptr ? open_event(*handle) : create_event(options);
}

NativeEvent::~NativeEvent() {
  driver::clean_up_in(context_.get(), context_.id(),
                      [&](const driver::Api& api) { api.event_destroy.unchecked(event_); });
}

// The driver's own wait cannot be given up, so this polls. But a query follows the newest record, and never
// says yes to an event that is always recorded again in time. So after a while another thread runs the
// driver's wait.
bool NativeEvent::wait(Timeout timeout) {
  const bool endless = timeout.duration() == Timeout{}.duration();
  if (endless && !Interrupts::wanted()) {
    context_.refuse_if_inherited();
    const driver::RelaxedCaptureScope relaxed;
    loaded_cuda().event_synchronize(event_);
    return true;
  }
  // A timeout on an interprocess event often means a dead recorder, and that thread would then spin for good.
  const bool may_use_thread = endless || !options_.interprocess;
  std::uint64_t wanted = 0;
  for (Backoff backoff(timeout, WaitPolicy::sleep); !query();) {
    if (!backoff.advance()) return query();
    if (may_use_thread && backoff.waited() >= kPollingAlone) {
      if (follow_background_wait(wanted, backoff.longest_sleep())) break;
    } else if (options_.blocking) {
      backoff.nap();
    } else {
      relax_cpu();
    }
  }
  return true;
}

// A background wait that is already under way may be for an older record than the caller's.
bool NativeEvent::follow_background_wait(std::uint64_t& wanted, std::chrono::nanoseconds most) {
  std::unique_lock lock(mutex_);
  if (wanted == 0) wanted = started_ + 1;
  if (started_ < wanted && started_ == finished_) {
    start_background_thread("cuev-wait", [self = shared_from_this()] { self->wait_in_background(); });
    ++started_;
  }
  const auto is_over = [&] { return finished_ >= wanted; };
  if (!changed_.wait_for(lock, std::min<std::chrono::nanoseconds>(most, kLongestFollow), is_over))
    return false;
  loaded_cuda().event_synchronize.check(result_);
  return true;
}

void NativeEvent::wait_in_background() {
  CUresult result = CUDA_ERROR_CONTEXT_IS_DESTROYED;
  driver::clean_up_in(context_.get(), context_.id(),
                      [&](const driver::Api& api) { result = api.event_synchronize.unchecked(event_); });
  const std::lock_guard lock(mutex_);
  result_ = result;
  ++finished_;
  changed_.notify_all();
}

}  // namespace cuev::detail
