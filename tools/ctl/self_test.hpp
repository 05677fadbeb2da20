// Passes one record from a new process to another, and checks that the second waited for it.
#pragma once

#include <cuev/client.hpp>

namespace cuev::ctl {

// The GPU is in exclusive-process mode and has refused one of the two, which says nothing of its health.
class GpuIsExclusive : public Error {
 public:
  GpuIsExclusive() : Error("the GPU is in exclusive mode, in which only one process can use it") {}
};

// With no GPU it is a counter between threads. With no client it is the driver's raw event or stream writes.
// Throws an `Error` that says what went wrong. This process must not have started CUDA.
void run_self_test(const std::optional<Client>& client, const std::optional<Device>& gpu, EventKind kind,
                   Timeout timeout);

}  // namespace cuev::ctl
