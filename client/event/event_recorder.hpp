#pragma once

#include <atomic>
#include <string>

#include "client/event/core/context_mapping.hpp"
#include "client/event/core/event_core.hpp"
#include "client/event/ipc_import.hpp"
#include "client/event/monitor/context_loss_monitor.hpp"
#include "client/event/stream_scope.hpp"
#include "client/event/stream_waiter.hpp"
#include "client/event/timestamps.hpp"
#include "client/wait/backoff.hpp"

namespace cuev::detail {

// Records on an event, from a stream or from the host: the Record rule of docs/architecture.md.
class EventRecorder {
 public:
  // `ipc` is null for a counter, and `timestamps` for an event without timing.
  EventRecorder(EventCore& event, StreamWaiter& waiter, IpcImport* ipc, Timestamps* timestamps,
                ContextLossMonitor& context_losses)
      : event_(event), waiter_(waiter), ipc_(ipc), timestamps_(timestamps), context_losses_(context_losses) {}

  // Both return the ticket.
  std::uint64_t record(CUstream stream, Backoff backoff);
  std::uint64_t record_from_host(Backoff&& backoff);

  // Throws what `record` would for this stream.
  void check_can_record(CUstream stream) const;

  // A record that will be queued later counts as pending until then.
  void begin_deferral();
  void end_deferral() { --event_.record_order().deferred; }

  // The GPU of an `ipc` event, or of the stream that last recorded here.
  [[nodiscard]] const std::string& gpu() const {
    return ipc_ != nullptr ? event_.gpu() : last_mapping_->gpu();
  }

 private:
  class RecordLock;

  std::uint64_t queue_record(CUstream stream, Backoff& backoff);
  void require_home(const StreamScope& scope) const;
  void check_not_behind_broken_wait();

  EventCore& event_;
  StreamWaiter& waiter_;
  IpcImport* ipc_;
  Timestamps* timestamps_;
  ContextLossMonitor& context_losses_;
  std::atomic<std::uint64_t> last_host_ticket_{0};

  // Guarded by the `RecordLock`.
  bool has_joined_ = false;
  const ContextMapping* last_mapping_ = nullptr;
  unsigned long long last_stream_id_ = 0;
  const ContextMapping* followed_mapping_ = nullptr;
  ContextLossMonitor::LastTicket* followed_ticket_ = nullptr;
};

}  // namespace cuev::detail
