#pragma once

#include <cstdint>

namespace cuev::daemon {

// A client and a buffer each cost a descriptor. Each kind has a limit of its own, so that neither can starve
// the other, or the driver.
struct DescriptorLimits {
  std::uint32_t clients = 0;
  std::uint32_t buffers = 0;
};

// Raises this process's limit as far as it goes, and divides it.
DescriptorLimits divide_descriptor_limit();

}  // namespace cuev::daemon
