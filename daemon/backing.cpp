#include "daemon/backing.hpp"

#include <fmt/format.h>
#include <sys/sysinfo.h>

#include <cuev/errors.hpp>

#include "proto/timestamps.hpp"

namespace cuev::daemon {

BackingPtr allocate_host_buffer(std::uint64_t bytes) {
  struct sysinfo machine {};
  ::sysinfo(&machine);
  const std::uint64_t installed = std::uint64_t{machine.totalram} * machine.mem_unit;
  if (bytes > installed) {
    throw LimitExceeded(
        fmt::format("{} bytes is more than this machine's {} of memory; ask for less", bytes, installed));
  }
  auto backing = std::make_shared<Backing>();
  backing->bytes = bytes;
  backing->memory = support::create_sealed_memory("cuev-buffer", bytes);
  return backing;
}

BackingPtr with_stamps(const BackingPtr& event) {
  auto backing = std::make_shared<Backing>();
  backing->memory = support::create_sealed_memory("cuev-stamps", sizeof(proto::TimestampRing));
  if (event) {
    backing->gpu = event->gpu;
    backing->handle = event->handle;
    backing->exported_event = event->exported_event;
    backing->helper = event->helper;
  }
  return backing;
}

}  // namespace cuev::daemon
