#pragma once

#include <atomic>

#include "client/event/core/context_mapping.hpp"
#include "client/event/core/event_core.hpp"
#include "client/event/ipc_import.hpp"
#include "client/event/monitor/context_loss_monitor.hpp"
#include "client/wait/backoff.hpp"

namespace cuev::detail {

// Makes streams wait for an event's tickets: the Block and Gate rules of docs/architecture.md.
class StreamWaiter {
 public:
  // `ipc` is null for a counter.
  StreamWaiter(EventCore& event, IpcImport* ipc, ContextLossMonitor& context_losses)
      : event_(event), ipc_(ipc), context_losses_(context_losses) {}

  // As `SharedEvent::block`.
  void block(CUstream stream, std::uint64_t ticket, Backoff backoff);
  // Makes a stream wait for an issued ticket, or for a break, which it need not be told of.
  void order_after(CUstream stream, std::uint64_t ticket);

  // The steps of those, for an issued ticket and with the stream's context current. The first waits for
  // `imported` if there is one, and else for the word. It returns false if there was nothing left to wait
  // for.
  bool queue_gated_wait(CUstream stream, ContextMapping& mapping, CUevent imported, std::uint64_t ticket,
                        std::uint64_t completed);
  void queue_ungated_wait(CUstream stream, const ContextMapping& mapping, std::uint64_t ticket);

 private:
  bool queue_once_issued(CUstream stream, std::uint64_t ticket, Backoff& backoff);
  void have_waits_monitored();
  void report_blocked_on(std::uint64_t ticket) const;

  EventCore& event_;
  IpcImport* ipc_;
  ContextLossMonitor& context_losses_;
  std::atomic<bool> is_monitored_{false};
};

}  // namespace cuev::detail
