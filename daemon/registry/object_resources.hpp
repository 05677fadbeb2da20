#pragma once

#include <boost/asio/post.hpp>
#include <cstdint>
#include <cuev/ipc_handle.hpp>
#include <memory>
#include <string>

#include "support/unique_fd.hpp"

namespace cuev::daemon {

// What an object is made of beyond the table. A counter has none, unless it has timing.
struct ObjectResources {
  std::string gpu;
  std::uint64_t bytes = 0;
  support::UniqueFd memory;
  bool is_lost = false;  // its memory stayed behind with the last daemon, and with its holders
  IpcHandle handle;
  std::shared_ptr<void> exported_event;  // dropping it returns the event to its maker; null with no handle
  const void* helper = nullptr;          // its maker, unless that is the daemon
};

using ResourcesPtr = std::shared_ptr<const ObjectResources>;

// With `linkable`, the memory is so if /dev/shm has room (daemon/base/linkable_memory.hpp).
ResourcesPtr allocate_host_buffer(std::uint64_t bytes, bool linkable = false);

// An event's resources, or none, with memory for its timestamps added.
ResourcesPtr with_timestamps(const ResourcesPtr& event, bool linkable);

// The same resources, which once unused are destroyed by `executor`. The last close of a descriptor frees its
// pages, which takes hundreds of milliseconds for a large buffer.
template <class Executor>
ResourcesPtr destroyed_on(const Executor& executor, ResourcesPtr resources) {
  const ObjectResources* contents = resources.get();
  return {contents,
          [executor, resources = std::move(resources)](const ObjectResources* /*contents*/) mutable {
            boost::asio::post(executor, [last = std::move(resources)] {});
          }};
}

}  // namespace cuev::daemon
