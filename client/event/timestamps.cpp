#include "client/event/timestamps.hpp"

#include <fcntl.h>

#include "client/process/deferred_deleter.hpp"
#include "support/system_error.hpp"

namespace cuev::detail {

Timestamps::Timestamps(int fd) : fd_(::fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1)) {
  if (!fd_) support::throw_errno("keep the event's stamps");
  mapping_ = support::map_shared(fd, 0, sizeof(proto::TimestampRing));
}

// Each context registers a mapping of its own, as it does of the table.
const Timestamps::Writer& Timestamps::writer_for(ContextMapping& mapping) {
  const std::lock_guard lock(mutex_);
  if (const auto known = writers_.find(&mapping); known != writers_.end()) return known->second;
  const driver::ClockKernel& kernel = mapping.clock_kernel();
  auto memory = support::map_shared(fd_.get(), 0, sizeof(proto::TimestampRing));
  return writers_
      .emplace(&mapping,
               Writer{kernel, proto::clock_of(mapping.gpu()), std::make_shared<PinnedMapping>(memory)})
      .first->second;
}

void Timestamps::stamp_on_host(std::uint64_t ticket) const {
  of(ticket).begin(ticket, proto::Timestamp::kHostClock);
  of(ticket).nanoseconds = static_cast<std::uint64_t>(support::Clock::now().time_since_epoch().count());
}

void Timestamps::stamp_on(CUstream stream, const Writer& writer, std::uint64_t ticket) const {
  of(ticket).begin(ticket, writer.clock);
  const std::size_t offset =
      ticket % proto::Timestamp::kCount * sizeof(proto::Timestamp) + offsetof(proto::Timestamp, nanoseconds);
  writer.kernel.launch(stream, writer.memory->device_address() + offset);
}

void Timestamps::release_writers() {
  const std::lock_guard lock(mutex_);
  for (auto& [mapping, writer] : writers_)
    DeferredDeleter::get().dispose(std::move(writer.memory), mapping->context_id());
  fd_.reset();
}

}  // namespace cuev::detail
