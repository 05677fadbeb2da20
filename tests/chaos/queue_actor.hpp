#pragma once

#include "tests/chaos/queue_board.hpp"

namespace cuev::chaos {

// A producer puts until it is killed, and a consumer gets until it has lost every producer. No call has a
// timeout, so that a hang shows. Throws on a wrong item, on any other error, and on a leak.
int play_queue(const QueueStage& stage, std::size_t part, std::uint64_t seed);

}  // namespace cuev::chaos
