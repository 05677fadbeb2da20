#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <string_view>

#include "client/connection/open_object.hpp"
#include "client/event/core/event_core.hpp"
#include "client/event/core/event_wording.hpp"
#include "client/event/event_recorder.hpp"
#include "client/event/ipc_import.hpp"
#include "client/event/monitor/context_loss_monitor.hpp"
#include "client/event/monitor/event_monitor.hpp"
#include "client/event/stream_waiter.hpp"
#include "client/event/timestamps.hpp"

namespace cuev::detail {

// One opening of an event by this process: how it opens and closes, and the parts that it is made of.
class OpenEvent final : public EventCore {
 public:
  using Wording = std::shared_ptr<const EventWording>;

  static std::shared_ptr<OpenEvent> make(const OpenResult& opened, Wording wording = {});
  static std::shared_ptr<OpenEvent> open(const Connection& connection, std::uint64_t id, Timeout timeout,
                                         Wording wording);
  // The same, but once the daemon has gone it opens a counter straight from the table, where no slot is
  // reused any more. With no holder entry, it can only wait. Throws `NotFound` if the event is not there.
  static std::shared_ptr<OpenEvent> open_to_wait(const Connection& connection, std::uint64_t id,
                                                 const std::string& name, Timeout timeout, Wording wording);

  OpenEvent(const OpenResult& opened, Wording wording);

  [[nodiscard]] EventRecorder& recorder() { return recorder_; }
  [[nodiscard]] StreamWaiter& stream_waiter() { return stream_waiter_; }
  [[nodiscard]] EventMonitor& monitor() const { return monitor_; }
  // Null for a counter.
  [[nodiscard]] const IpcImport* ipc() const { return ipc_.get(); }
  // Null without timing.
  [[nodiscard]] const Timestamps* timestamps() const { return timestamps_.get(); }

  void close() noexcept;
  // Closes it so that waiters take it for a death.
  void abandon(std::string_view cause) noexcept;
  void close_inherited() noexcept { mark_closed(); }

  bool release_if_retired() override;

 private:
  [[nodiscard]] bool is_retired();
  [[nodiscard]] bool has_left_the_streams();

  EventMonitor& monitor_;
  ContextLossMonitor& context_losses_;
  std::unique_ptr<IpcImport> ipc_;
  std::unique_ptr<Timestamps> timestamps_;
  StreamWaiter stream_waiter_;
  EventRecorder recorder_;
  std::shared_ptr<std::atomic<Drained>> drained_;  // guarded by the monitor
};

}  // namespace cuev::detail
