#pragma once

#include <cuev/ipc_handle.hpp>
#include <memory>
#include <mutex>

#include "client/event/core/context_mapping.hpp"
#include "client/event/core/event_core.hpp"

namespace cuev::detail {

// An `ipc` event's handle, which the daemon has published in the table, and the CUDA event that this process
// has reopened from it.
class IpcImport {
 public:
  explicit IpcImport(EventCore& event);

  // As `SharedEvent::ipc_handle`.
  [[nodiscard]] IpcHandle give_out_handle() const;

  // Reopens the handle on first use. `home` is the primary context of the event's GPU. Null if the event does
  // without its handle.
  CUevent event_in(const ContextMapping& home);

  // No call may be running.
  void release();

 private:
  class ImportedEvent;

  [[nodiscard]] bool is_losing_its_handle() const;

  EventCore& event_;
  IpcHandle handle_;
  std::mutex mutex_;
  std::shared_ptr<ImportedEvent> imported_;
};

}  // namespace cuev::detail
