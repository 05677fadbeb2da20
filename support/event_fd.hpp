#pragma once

#include <sys/eventfd.h>

#include "support/standard_fds.hpp"
#include "support/system_error.hpp"
#include "support/unique_fd.hpp"

namespace cuev::support {

// A descriptor that is readable from `signal` until `drain`. Neither blocks.
class EventFd {
 public:
  EventFd() {
    const StandardFdsFilled filled;
    fd_.reset(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    if (!fd_) throw_errno("create an eventfd");
  }

  [[nodiscard]] int fd() const { return fd_.get(); }
  void signal() const noexcept { ::eventfd_write(fd_.get(), 1); }

  // Returns whether it had been signalled.
  bool drain() const noexcept {
    eventfd_t signals = 0;
    return ::eventfd_read(fd_.get(), &signals) == 0;
  }

 private:
  UniqueFd fd_;
};

}  // namespace cuev::support
