#pragma once

#include "tests/chaos/board.hpp"

namespace cuev::chaos {

// Plays one part, round after round, until the board says to finish. No wait has a timeout, so that a hang
// shows. Throws on wrong data, on an error that a crash does not explain, and on a leak.
int play(const Stage& stage, std::size_t part, std::uint64_t seed);

}  // namespace cuev::chaos
