// Passes one record from a new process to another, and checks that the second waited for it.
#pragma once

#include <cuev/client.hpp>

namespace cuev::ctl {

// With no GPU it is a counter between threads. With no client it is the driver's bare event or stream writes.
// Throws an `Error` that says what went wrong. This process must not have started CUDA.
void run_trial(const std::optional<Client>& client, const std::optional<Device>& gpu, EventKind kind,
               Timeout timeout);

}  // namespace cuev::ctl
