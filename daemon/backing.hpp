#pragma once

#include <cstdint>
#include <cuev/ipc_handle.hpp>
#include <memory>
#include <string>

#include "support/unique_fd.hpp"

namespace cuev::daemon {

// What an object is made of beyond the table. A counter has none.
struct Backing {
  std::string gpu;
  std::uint64_t bytes = 0;
  support::UniqueFd memory;
  IpcHandle handle;
  std::shared_ptr<void> exported_event;  // dropping it returns the event to its GPU's worker
};

using BackingPtr = std::shared_ptr<const Backing>;

BackingPtr allocate_host_buffer(std::uint64_t bytes);

}  // namespace cuev::daemon
