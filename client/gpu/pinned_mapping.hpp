#pragma once

#include <memory>

#include "driver/memory.hpp"
#include "support/shared_memory.hpp"

namespace cuev::detail {

// A mapping that streams of the current context can reach.
class PinnedMapping {
 public:
  // Takes `mapping` only if it succeeds.
  explicit PinnedMapping(support::Mapping& mapping);
  // Shares it, so that it can outlast the pinning.
  explicit PinnedMapping(const std::shared_ptr<support::Mapping>& mapping);
  PinnedMapping(const PinnedMapping&) = delete;
  PinnedMapping& operator=(const PinnedMapping&) = delete;
  ~PinnedMapping();

  [[nodiscard]] CUdeviceptr device_address() const { return registration_.address(); }
  [[nodiscard]] bool in_primary_context() const { return registration_.in_primary_context(); }
  [[nodiscard]] const driver::HostRegistration& registration() const { return registration_; }

 private:
  using Share = std::shared_ptr<support::Mapping>;

  std::unique_ptr<Share> mapping_;
  driver::HostRegistration registration_;
};

}  // namespace cuev::detail
