#pragma once

#include <atomic>
#include <chrono>
#include <compare>
#include <cstdint>
#include <functional>
#include <optional>

#include <cuev/device.hpp>
#include <cuev/elapsed.hpp>
#include <cuev/ipc_handle.hpp>
#include <cuev/stream.hpp>
#include <cuev/timeout.hpp>

struct CUctx_st;
struct CUevent_st;

namespace cuev {

namespace detail {
class EventFreeList;
class GpuContext;
}  // namespace detail

/// Options of an `Event`.
struct EventOptions {
  bool timing = false;    ///< Allow `elapsed_time`, which makes records slower.
  bool blocking = false;  ///< `synchronize` sleeps instead of spinning.
  bool interprocess =
      false;  ///< Allow `ipc_handle`. Cannot go with `timing`, and implies `external` in a capture.
  bool external = false;  ///< On a capturing stream, records and waits become nodes of the graph.

  friend bool operator==(const EventOptions&, const EventOptions&) = default;
};

/// A CUDA event that belongs to this process. It needs no daemon, and counts as complete until it is
/// recorded.
///
/// Every const call is thread-safe, and leaves the thread's context as it was. A moved-from event is as new.
class CUEV_API Event {
 public:
  /// An event that is created in the context of its first record. Does not start CUDA.
  Event() noexcept;
  explicit Event(EventOptions options);

  /// An event that is created at once, in the primary context of `device`.
  explicit Event(const Device& device, EventOptions options = {});

  /// Opens an interprocess event of another process, or a `SharedEvent`'s handle. `interprocess` is implied.
  [[nodiscard]] static Event from_ipc_handle(const Device& device, const IpcHandle& handle,
                                             EventOptions options = {});

  Event(Event&& other) noexcept;
  Event& operator=(Event&& other) noexcept;
  ~Event();

  /// Makes the event stand for the work now on `stream`, which must be of the event's context.
  void record(Stream stream = {}) const;

  /// The same, unless `record` or `record_once` has been called before.
  void record_once(Stream stream = {}) const;

  /// Makes later work on `stream`, of any GPU, wait for the latest record.
  void block(Stream stream = {}) const;

  /// Whether the latest record has completed.
  [[nodiscard]] bool query() const;

  /// Makes this thread wait until the latest record has completed.
  void synchronize(Timeout timeout = {}) const;

  /// The time from this event to `end`. Throws `TimingDisabled`, `NotRecorded` or `NotComplete`.
  [[nodiscard]] Elapsed elapsed_time(const Event& end) const;
  friend Elapsed operator-(const Event& end, const Event& start) { return start.elapsed_time(end); }

  /// The handle for other processes. An event that is not created yet is created on the thread's GPU.
  [[nodiscard]] IpcHandle ipc_handle() const;

  /// The raw `cudaEvent_t`; null until the event is created.
  [[nodiscard]] CUevent_st* get() const noexcept;
  operator CUevent_st*() const noexcept { return get(); }

  /// The event's GPU; none until it is created.
  [[nodiscard]] std::optional<Device> device() const;

  /// The event's `CUcontext`; null until it is created.
  [[nodiscard]] CUctx_st* context() const noexcept;

  /// Whether there is a CUDA event yet.
  [[nodiscard]] bool is_created() const noexcept { return state_.load() != nullptr; }

  /// The options that the event was given.
  [[nodiscard]] EventOptions options() const noexcept { return options_; }

  /// Unique in this process. Events compare and hash by it, so being created or moved changes neither.
  [[nodiscard]] std::uint64_t id() const noexcept { return id_; }

  friend bool operator==(const Event& left, const Event& right) noexcept { return left.id_ == right.id_; }
  friend auto operator<=>(const Event& left, const Event& right) noexcept { return left.id_ <=> right.id_; }

 private:
  friend class detail::EventFreeList;
  struct State;

  State& create_in(const detail::GpuContext& context, const IpcHandle* handle = nullptr) const;
  State& created_for(Stream stream) const;
  void forget_records() const noexcept;
  void destroy() noexcept;

  EventOptions options_;
  std::uint64_t id_;
  mutable std::atomic<State*> state_{nullptr};
};

}  // namespace cuev

template <>
struct std::hash<cuev::Event> {
  std::size_t operator()(const cuev::Event& event) const noexcept {
    return std::hash<std::uint64_t>{}(event.id());
  }
};
