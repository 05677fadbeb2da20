#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>

#include <cuev/stream.hpp>
#include <cuev/subscription.hpp>
#include <cuev/ticket.hpp>

struct CUevent_st;

namespace cuev {

/// What happened to an event.
enum class TraceAction {
  create,       ///< An `Event` got its CUDA event, or a `SharedEvent` was created or opened.
  destroy,      ///< That CUDA event is about to be destroyed, or the `SharedEvent` to be closed.
  record,       ///< `record` has returned.
  wait,         ///< `block` has returned.
  synchronize,  ///< `synchronize` or `wait_next` has returned.
};

/// One thing that happened to one event. Valid only during the callback.
struct TraceEntry {
  TraceAction action = TraceAction::create;
  std::uint64_t event = 0;            ///< Unique in this process. For an `Event`, its `id()`.
  std::string_view name = {};         ///< Of a `SharedEvent`; empty for an `Event`.
  CUevent_st* handle = nullptr;       ///< Of an `Event`.
  std::optional<Stream> stream = {};  ///< Of a record or a wait; none for a record from the host.
  std::optional<Ticket> ticket = {};  ///< Of a `SharedEvent`'s record, wait or synchronize.
};

/// Calls `callback` for everything that happens to any event in this process, on the thread that does it.
/// Calls that fail, waits for an `Event` that was never recorded, and the callback's own calls are left out.
/// Entries from different threads may arrive in any order.
CUEV_API Subscription on_trace(std::function<void(const TraceEntry&)> callback);

}  // namespace cuev
