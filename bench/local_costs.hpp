// What the process-local library's calls cost, in nanoseconds, against the driver's own.
#pragma once

#include "bench/measure.hpp"

namespace cuev::bench {

struct LocalCosts {
  Comparison record;
  Comparison timed_record;
  Comparison query;
  Comparison pool;          // get and drop, against create and destroy
  Comparison large_pinned;  // allocate and free, against the driver's
  Comparison small_pinned;  // the same, where the driver can serve it from memory that it has pinned already
};

LocalCosts measure_local_costs();

}  // namespace cuev::bench
