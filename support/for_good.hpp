#pragma once

#include <atomic>
#include <new>

namespace cuev::support {

// For an object that must never be destroyed, such as what a forked child has inherited. It stays reachable,
// so that a leak checker passes over it. This takes no lock.
inline void keep_for_good(const void* object) noexcept {
  struct Kept {
    const void* object;
    const Kept* older;
  };
  static std::atomic<const Kept*> newest{nullptr};
  auto* kept = new (std::nothrow) Kept{object, newest};
  while (kept != nullptr && !newest.compare_exchange_weak(kept->older, kept)) {
  }
}

}  // namespace cuev::support
