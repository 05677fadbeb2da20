#pragma once

#include <atomic>
#include <cuev/trace.hpp>

namespace cuev::detail {

inline std::atomic<int> trace_subscribers{0};

// All that tracing costs while nobody subscribes.
inline bool is_tracing() noexcept { return trace_subscribers.load(std::memory_order_relaxed) != 0; }

// Runs the users' callbacks, so hold no lock.
void emit(const TraceEntry& entry) noexcept;

inline std::uint64_t next_event_id() noexcept {
  static std::atomic<std::uint64_t> last{0};
  return last.fetch_add(1, std::memory_order_relaxed) + 1;
}

}  // namespace cuev::detail
