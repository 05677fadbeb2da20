#include "client/gpu/pinned_mapping.hpp"

#include <sys/mman.h>

#include "client/process/exit.hpp"
#include "support/never_destroyed.hpp"

namespace cuev::detail {

PinnedMapping::PinnedMapping(support::Mapping& mapping)
    : mapping_(std::make_unique<Share>(std::make_shared<support::Mapping>())),
      registration_(mapping.get_address(), mapping.get_size()) {
  (*mapping_)->swap(mapping);
  prepare_for_exit_before_cuda();
}

PinnedMapping::PinnedMapping(const std::shared_ptr<support::Mapping>& mapping)
    : mapping_(std::make_unique<Share>(mapping)), registration_(mapping->get_address(), mapping->get_size()) {
  // A forked child must find it mapped, whatever the driver has advised. A fork never moves shared pages.
  ::madvise(mapping->get_address(), mapping->get_size(), MADV_DOFORK);
  prepare_for_exit_before_cuda();
}

PinnedMapping::~PinnedMapping() {
  if (!in_primary_context()) support::leak_on_purpose(mapping_.release());
}

}  // namespace cuev::detail
