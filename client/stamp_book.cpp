#include "client/stamp_book.hpp"

#include <fcntl.h>

#include "client/process.hpp"
#include "support/system_error.hpp"

namespace cuev::detail {

StampBook::StampBook(int fd) : fd_(::fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1)) {
  if (!fd_) support::throw_errno("keep the event's stamps");
  mapping_ = support::map_shared(fd, 0, sizeof(proto::TimestampRing));
}

// Each context registers a mapping of its own, as it does of the table.
const StampBook::Pen& StampBook::pen_for(ContextView& view) {
  const std::lock_guard lock(mutex_);
  if (const auto known = pens_.find(&view); known != pens_.end()) return known->second;
  const driver::ClockKernel& kernel = view.clock_kernel();
  auto mapping = support::map_shared(fd_.get(), 0, sizeof(proto::TimestampRing));
  return pens_
      .emplace(&view, Pen{kernel, proto::clock_of(view.gpu()), std::make_shared<PinnedMapping>(mapping)})
      .first->second;
}

void StampBook::stamp_on_host(std::uint64_t ticket) const {
  of(ticket).begin(ticket, proto::Timestamp::kHostClock);
  of(ticket).nanoseconds = static_cast<std::uint64_t>(support::Clock::now().time_since_epoch().count());
}

void StampBook::stamp_on(CUstream stream, const Pen& pen, std::uint64_t ticket) const {
  of(ticket).begin(ticket, pen.clock);
  const std::size_t offset =
      ticket % proto::Timestamp::kCount * sizeof(proto::Timestamp) + offsetof(proto::Timestamp, nanoseconds);
  pen.kernel.launch(stream, pen.memory->device_address() + offset);
}

void StampBook::put_away_pens() {
  const std::lock_guard lock(mutex_);
  for (auto& [view, pen] : pens_) Process::get().janitor().dispose(std::move(pen.memory), view->context_id());
  fd_.reset();
}

}  // namespace cuev::detail
