#pragma once

#include <cstdint>

namespace cuev::daemon {

// A client and a buffer each cost a descriptor. Each kind has its own share, so that neither can starve the
// other, or the driver.
struct DescriptorShares {
  std::uint32_t clients = 0;
  std::uint32_t buffers = 0;
};

// Raises this process's limit as far as it goes, and divides it.
DescriptorShares share_out_descriptors();

}  // namespace cuev::daemon
