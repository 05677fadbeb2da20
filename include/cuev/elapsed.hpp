#pragma once

#include <chrono>

namespace cuev {

/// The time between two records, in milliseconds.
using Elapsed = std::chrono::duration<double, std::milli>;

}  // namespace cuev
