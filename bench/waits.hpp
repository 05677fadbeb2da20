#pragma once

#include "bench/measure.hpp"

namespace cuev::bench {

struct LongWait {
  Comparison cpu_percent;
  Comparison lateness;
  Stats bare_naps_percent;  // the least that any waiter which is never 1 ms late can use
};

// A 500 ms host wait for a pending record, against cuEventSynchronize.
LongWait measure_long_wait();

// In nanoseconds: against cuEventQuery on a GPU, else against one atomic load.
Comparison measure_query(bool on_gpu);

// From sending SIGKILL to a recorder until its waiter has PeerLost. On a GPU, the record is pending.
Comparison measure_kill(bool on_gpu);

}  // namespace cuev::bench
