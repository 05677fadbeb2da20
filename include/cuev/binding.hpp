// What a binding for another language needs, beyond what C++ programs use.
#pragma once

#include <pthread.h>
#include <sys/types.h>

#include <functional>
#include <memory>
#include <string_view>
#include <utility>

#include <cuev/client.hpp>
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

/// For the error that a `Forwarder` is given: a function that throws it, and then does count.
CUEV_API std::function<void()> throw_later(const PeerLost& error);

/// For a library on top of channels: what `cuevctl` calls this process, and what it and the log call this
/// end's waits. `awaited` follows "has waited 60 s for". Each is cut at 300 bytes.
CUEV_API void describe(const Producer& producer, std::string_view role, std::string_view awaited);
CUEV_API void describe(const Consumer& consumer, std::string_view role, std::string_view awaited);

/// As `open_channel` with no time to wait, but the daemon does not search for similar names.
CUEV_API Channel open_channel_at_once(const Client& client, std::string_view name);

/// Undoes the receive of a message that the program has not seen. False if that is too late.
CUEV_API bool put_back(Message& message);

/// Makes the item the next that its `Queue` gives. It is lost if that closes first.
CUEV_API void put_back(QueueItem& item);

/// For the parent of the process that a queue's token was for, once that has ended. If it never opened the
/// token, it counts as having closed the queue, or died.
CUEV_API void revoke(const Client& client, const Token& token, bool died);

/// For a process that has finished its work, and is about to be killed: the queue takes that for a close.
CUEV_API void expect_end_of(const Queue& queue, pid_t pid);

/// Whether an end holds every slot, and no other thread has ever had one of them.
CUEV_API bool is_blocked_by_itself(const Producer& producer);
CUEV_API bool is_blocked_by_itself(const Consumer& consumer);

/// How many it has received and not released.
CUEV_API std::size_t messages_held_by(const Consumer& consumer);

/// The channel's buffer.
CUEV_API std::shared_ptr<const SharedBuffer> buffer_of(const Slot& slot);
CUEV_API std::shared_ptr<const SharedBuffer> buffer_of(const Message& message);

/// Keeps a host buffer's bytes at their address, but not its name, after it is closed.
CUEV_API std::shared_ptr<const void> keep_mapped(const SharedBuffer& buffer);

/// What errors, traces and `cuevctl` call this process, such as its script. Call it before connecting.
CUEV_API void set_program_name(std::string_view name);

/// Whether a stream is stuck on a broken `ipc` event, so that freeing GPU memory or modules would hang.
CUEV_API bool has_stuck_stream();

/// Call it as the interpreter starts to destroy its objects. With a stuck stream, the process then has 10 s.
CUEV_API void limit_exit();

/// Makes the process's end count as a death for all that it has open. Waiters' errors include `cause`.
CUEV_API void report_failure(std::string_view cause);

}  // namespace cuev::binding
