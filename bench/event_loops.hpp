#pragma once

#include "bench/measure.hpp"

namespace cuev::bench {

// From just before a host record until another process's `poll` returns, against a byte through a pipe.
// That process has `others` more waits pending, which for the pipe cost it nothing.
Comparison measure_wake_up(std::size_t others, bool on_one_core);

// The percentage of a core that a thousand pending waits use. On a GPU, their records are queued.
Comparison measure_pending_waits(bool on_gpu);

}  // namespace cuev::bench
