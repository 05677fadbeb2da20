#include "client/process/fork.hpp"

#include <pthread.h>

namespace cuev::detail {
namespace {

// A child runs the oldest handler first, so every other one sees the new generation.
__attribute__((constructor(101))) void count_forks() {
  ::pthread_atfork(nullptr, nullptr, ForkGeneration::advance_in_child);
}

}  // namespace
}  // namespace cuev::detail
