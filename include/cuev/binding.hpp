// What a binding for another language needs, beyond what C++ programs use.
#pragma once

#include <pthread.h>
#include <sys/types.h>

#include <functional>
#include <memory>
#include <string_view>
#include <utility>

#include <cuev/errors.hpp>

namespace cuev::detail {
struct BrokenWaitState;
}

namespace cuev::binding {

/// A stream wait whose event has broken, and that has not been raised in the thread that queued it.
/// Cheap to copy, and thread-safe.
class CUEV_API BrokenWait {
 public:
  explicit BrokenWait(std::shared_ptr<detail::BrokenWaitState> state) : state_(std::move(state)) {}

  [[nodiscard]] const PeerLost& error() const;

  /// The thread that queued it, which may have ended.
  [[nodiscard]] pthread_t thread() const;
  [[nodiscard]] pid_t thread_id() const;

  /// Whether `receiver` has no need of the error any more. Its own thread needs it until it has had it.
  /// Another, which stands in for that, needs it until any thread has, or a callback has run.
  [[nodiscard]] bool has_reached(pthread_t receiver) const;

  /// Lets the work behind it run. Call it once the thread is sure to get the error before it goes on.
  void release() const;

  /// Says that `receiver` has had the error. Also releases it.
  void mark_reached(pthread_t receiver) const;

 private:
  std::shared_ptr<detail::BrokenWaitState> state_;
};

/// For a language that can interrupt a thread. From now on, work stays held back until its own thread has had
/// the error, and `interrupt` is called once for each broken wait whose thread does not soon ask by itself.
/// It runs on a background thread, and must not block. Forked children inherit it.
CUEV_API void interrupt_with(void (*interrupt)(const BrokenWait&));

/// Whether the error is about a stream wait that was queued earlier, and not about the call that threw it.
CUEV_API bool is_for_earlier_wait(const Error& error);

/// Wraps an `on_broken` callback that only passes the news on, and so does not count as telling the program.
struct Forwarder {
  std::function<void(const PeerLost&)> callback;

  void operator()(const PeerLost& error) const { callback(error); }
};

/// What errors, traces and `cuevctl` call this process, such as its script. Call it before connecting.
CUEV_API void set_program_name(std::string_view name);

/// Whether a stream is stuck on a broken `ipc` event, so that freeing GPU memory or modules would hang.
CUEV_API bool has_stuck_stream();

/// Call it as the interpreter starts to destroy its objects. With a stuck stream, the process then has 10 s.
CUEV_API void limit_exit();

/// Makes the process's end count as a death for all that it has open. Waiters' errors include `cause`.
CUEV_API void report_failure(std::string_view cause);

}  // namespace cuev::binding
