#pragma once

#include <atomic>
#include <cuev/trace.hpp>

namespace cuev::detail {

inline std::atomic<int> trace_subscribers{0};

// All that tracing costs while nobody subscribes.
inline bool is_tracing() noexcept { return trace_subscribers.load(std::memory_order_relaxed) != 0; }

// Runs the users' callbacks, so hold no lock, or else a `TraceDeferral`.
void emit(const TraceEntry& entry) noexcept;

// Holds this thread's entries back until the outermost one ends. Make it before taking a lock.
class TraceDeferral {
 public:
  TraceDeferral() { begin(); }
  TraceDeferral(const TraceDeferral&) = delete;
  TraceDeferral& operator=(const TraceDeferral&) = delete;
  ~TraceDeferral() { end(); }

  static void begin() noexcept { ++depth; }
  static void end() noexcept {
    if (--depth == 0 && deferred != nullptr) emit_deferred();
  }

 private:
  friend void emit(const TraceEntry& entry) noexcept;
  struct Entries;

  static void defer(const TraceEntry& entry) noexcept;
  static void emit_deferred() noexcept;

  [[gnu::tls_model("initial-exec")]] static inline thread_local int depth = 0;
  [[gnu::tls_model("initial-exec")]] static inline thread_local Entries* deferred = nullptr;
};

inline std::uint64_t next_event_id() noexcept {
  static std::atomic<std::uint64_t> last{0};
  return last.fetch_add(1, std::memory_order_relaxed) + 1;
}

}  // namespace cuev::detail
