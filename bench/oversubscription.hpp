#pragma once

#include "bench/measure.hpp"

namespace cuev::bench {

// Microseconds for every one of 8 pairs of processes on 2 cores to make a round trip, so that the slowest
// counts.
struct Oversubscription {
  Stats sleeping;
  Stats spinning;
  Stats pipes;
};

Oversubscription measure_oversubscription();

}  // namespace cuev::bench
