#pragma once

#include "bench/measure.hpp"

namespace cuev::bench {

// Nanoseconds a 64-byte message, one way between two processes: a host channel against a Unix socket.
Comparison measure_channel_rate();

}  // namespace cuev::bench
