#pragma once

#include "tests/chaos/testbed.hpp"

namespace cuev::chaos {

// Kills and stops the producers and consumers of a bounded queue, and then of an unbounded one. Throws if
// anything hangs or fails, or if an item is lost that no killed consumer can have taken. Returns a report.
std::string strike_queues(Testbed& testbed, std::uint64_t seed, std::uint64_t kills);

}  // namespace cuev::chaos
