#include "daemon/requests/buffer_quota.hpp"

#include <cuev/errors.hpp>

#include "support/format.hpp"

namespace cuev::daemon {

void BufferQuota::require_room() const {
  if (used_ < limit_) return;
  throw LimitExceeded(support::format(
      "the daemon already has its limit of {} buffers, channels and events with timing; close "
      "some, or start cuevd with a larger `ulimit -Hn`",
      limit_));
}

ResourcesPtr BufferQuota::charge(ResourcesPtr resources) {
  ++used_;
  const ObjectResources* contents = resources.get();
  return {contents, [this, resources = std::move(resources)](const ObjectResources* /*contents*/) mutable {
            --used_;
            resources.reset();
          }};
}

}  // namespace cuev::daemon
