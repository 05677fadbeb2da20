#include "daemon/registry/object_resources.hpp"

#include <sys/sysinfo.h>

#include <cuev/errors.hpp>

#include "daemon/base/linkable_memory.hpp"
#include "proto/timestamps.hpp"
#include "support/format.hpp"

namespace cuev::daemon {
namespace {

support::UniqueFd create_memory(const char* label, std::size_t bytes, bool linkable) {
  support::UniqueFd memory = linkable ? try_create_linkable_memory(bytes) : support::UniqueFd();
  return memory ? std::move(memory) : support::create_sealed_memory(label, bytes);
}

}  // namespace

ResourcesPtr allocate_host_buffer(std::uint64_t bytes, bool linkable) {
  struct sysinfo machine {};
  ::sysinfo(&machine);
  const std::uint64_t installed = std::uint64_t{machine.totalram} * machine.mem_unit;
  if (bytes > installed) {
    throw LimitExceeded(
        support::format("{} bytes is more than this machine's {} of memory; ask for less", bytes, installed));
  }
  auto resources = std::make_shared<ObjectResources>();
  resources->bytes = bytes;
  resources->memory = create_memory("cuev-buffer", bytes, linkable);
  return resources;
}

ResourcesPtr with_timestamps(const ResourcesPtr& event, bool linkable) {
  auto resources = std::make_shared<ObjectResources>();
  resources->memory = create_memory("cuev-timestamps", sizeof(proto::TimestampRing), linkable);
  if (event) {
    resources->gpu = event->gpu;
    resources->handle = event->handle;
    resources->exported_event = event->exported_event;
    resources->helper = event->helper;
  }
  return resources;
}

}  // namespace cuev::daemon
