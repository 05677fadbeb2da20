// Sleeping on a word of shared memory.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

#include "proto/table.hpp"

namespace cuev::proto {

// Returns at once unless the word holds `seen`.
inline void sleep_on(HalfWord& word, std::uint32_t seen, std::chrono::nanoseconds most) {
  const auto whole = std::chrono::floor<std::chrono::seconds>(most);
  const timespec timeout{whole.count(), (most - whole).count()};
  ::syscall(SYS_futex, &word, FUTEX_WAIT, seen, &timeout, nullptr, 0);
}

inline void wake_all_on(HalfWord& word) {
  ::syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

inline void wake_poller(PollerFutex& futex) {
  ++futex.wakes;
  wake_all_on(futex.wakes);
}

}  // namespace cuev::proto
