#pragma once

#include <cuev/elapsed.hpp>

#include "client/event/open_event.hpp"

namespace cuev::detail {

// The time between two records, which any holder can read.
Elapsed elapsed_between(OpenEvent& first, std::uint64_t start, OpenEvent& second, std::uint64_t end);

}  // namespace cuev::detail
