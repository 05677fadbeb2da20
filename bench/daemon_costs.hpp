#pragma once

#include "bench/measure.hpp"

namespace cuev::bench {

struct Crowding {
  Comparison cycle;     // create, open and close: with 60,000 counters alive, against with 100
  double few_resident;  // MiB
  double many_resident;
};

Crowding measure_crowding();

// The longest of the opens that are made during one `cuevctl status` with 60,000 counters alive, against the
// longest of as many made alone, in milliseconds.
Comparison measure_pause_for_a_look();

// MiB of GPU memory that go when a daemon gets its first event of each kind.
struct GpuFootprint {
  double counter;
  double ipc;
};

GpuFootprint measure_gpu_footprint();

// Opening another process's event while 1,000 clients hold 60,000, and on an idle daemon, in microseconds.
Comparison measure_open_under_load();

}  // namespace cuev::bench
