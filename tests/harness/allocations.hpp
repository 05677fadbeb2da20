#pragma once

#include <cstddef>

namespace cuev::test {

// How often this thread has called `operator new`.
std::size_t allocations_on_this_thread();

}  // namespace cuev::test
