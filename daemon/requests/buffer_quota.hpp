#pragma once

#include "daemon/registry/object_resources.hpp"

namespace cuev::daemon {

// Counts the objects whose memory costs the daemon a descriptor. It must outlive them.
class BufferQuota {
 public:
  explicit BufferQuota(std::size_t limit) : limit_(limit) {}

  // Throws `LimitExceeded`.
  void require_room() const;

  // The same resources, which count for as long as they last. It does not look at the limit, since a
  // successor keeps all that a daemon with a higher one had.
  ResourcesPtr charge(ResourcesPtr resources);

  [[nodiscard]] std::size_t used() const { return used_; }
  [[nodiscard]] std::size_t limit() const { return limit_; }

 private:
  std::size_t limit_;
  std::size_t used_ = 0;
};

}  // namespace cuev::daemon
