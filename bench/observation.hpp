// What it costs to see what a job does, and how true the times are.
#pragma once

#include "bench/measure.hpp"

namespace cuev::bench {

// Nanoseconds a host record, while `cuevctl top` looks a hundred times a second, against with nobody looking.
Comparison measure_watched_record();

// The same, with CUEV_TRACE against without.
Comparison measure_traced_record();

struct Timing {
  Stats error;        // microseconds from what local CUDA events say, over kernels of 0.1 to 5 ms
  Comparison record;  // microseconds until a record on an idle stream completes, against one with no timing
};

Timing measure_timing();

}  // namespace cuev::bench
