#pragma once

#include <atomic>

#include "tools/demo/sources.hpp"
#include "tools/demo/transfer.hpp"

namespace cuev::demo {

// Sends files until none is left. `next_file` is in memory that all producers share.
// With `crash`, the process kills itself straight after publishing its first piece.
void produce(const Settings& settings, int index, const std::vector<Source>& sources,
             std::atomic<std::size_t>& next_file, bool crash);

}  // namespace cuev::demo
