#pragma once

#include <cuev/ipc_handle.hpp>
#include <string>
#include <vector>

#include "daemon/socket/driver_files.hpp"
#include "driver/context.hpp"
#include "support/unique_fd.hpp"

namespace cuev::daemon {

// The daemon's context on one GPU, and the interprocess events in it. For one thread only.
class GpuExporter {
 public:
  // What the driver lets one context export.
  static constexpr std::size_t kMaxEvents = 4096;

  struct Event {
    CUevent event;
    IpcHandle handle;
  };

  GpuExporter(const std::string& gpu, DriverFiles& files);

  Event create_event();
  void destroy_event(CUevent event);
  [[nodiscard]] support::UniqueFd allocate(std::size_t bytes) const;

  [[nodiscard]] bool has_events() const { return live_ > 0; }

 private:
  Event export_new_event();

  DriverFiles& files_;
  bool has_file_ = false;
  driver::PrimaryContext context_;
  driver::ContextScope scope_;
  std::size_t live_ = 0;
  // Events whose last record is pending, perhaps for ever. If one is destroyed, the driver blocks on it when
  // it next runs out of places. Releasing the context frees them safely.
  std::vector<CUevent> pending_;
};

}  // namespace cuev::daemon
