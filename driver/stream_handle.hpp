#pragma once

#include <dlfcn.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>

#include "driver/api.hpp"

namespace cuev::driver {

// The driver allocates its streams, and reads a handle without checking it.
inline bool may_be_a_stream(std::uintptr_t handle) {
  const auto* address = reinterpret_cast<const void*>(handle);
  // The kernel reads the set before it refuses the operation, and so tells whether the memory is readable.
  constexpr int no_operation = -1;
  ::syscall(SYS_rt_sigprocmask, no_operation, address, nullptr, sizeof(std::uint64_t));
  Dl_info program{};
  return errno != EFAULT && ::dladdr(address, &program) == 0;
}

}  // namespace cuev::driver
