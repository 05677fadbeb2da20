#include "daemon/registry/object_resources.hpp"

#include <sys/sysinfo.h>

#include <cuev/errors.hpp>

#include "proto/timestamps.hpp"
#include "support/format.hpp"

namespace cuev::daemon {

ResourcesPtr allocate_host_buffer(std::uint64_t bytes) {
  struct sysinfo machine {};
  ::sysinfo(&machine);
  const std::uint64_t installed = std::uint64_t{machine.totalram} * machine.mem_unit;
  if (bytes > installed) {
    throw LimitExceeded(
        support::format("{} bytes is more than this machine's {} of memory; ask for less", bytes, installed));
  }
  auto resources = std::make_shared<ObjectResources>();
  resources->bytes = bytes;
  resources->memory = support::create_sealed_memory("cuev-buffer", bytes);
  return resources;
}

ResourcesPtr with_timestamps(const ResourcesPtr& event) {
  auto resources = std::make_shared<ObjectResources>();
  resources->memory = support::create_sealed_memory("cuev-timestamps", sizeof(proto::TimestampRing));
  if (event) {
    resources->gpu = event->gpu;
    resources->handle = event->handle;
    resources->exported_event = event->exported_event;
    resources->helper = event->helper;
  }
  return resources;
}

}  // namespace cuev::daemon
