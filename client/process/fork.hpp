// A forked child has only the forking thread, so any lock that it inherits may be held for good, and CUDA
// refuses to work in it. It therefore leaves its parent's objects alone, and makes its own.
#pragma once

#include <atomic>
#include <cstdint>

#include "support/grow_only_list.hpp"
#include "support/never_destroyed.hpp"

namespace cuev::detail {

// A member that tells whether its object was made by this process.
class ForkGeneration {
 public:
  [[nodiscard]] bool is_inherited() const { return made_in_ != current.load(std::memory_order_relaxed); }

  static void advance_in_child() { ++current; }

 private:
  // How many forks lie between the process that loaded the library and this one.
  static inline std::atomic<std::uint32_t> current{0};

  std::uint32_t made_in_ = current.load(std::memory_order_relaxed);
};

// What a process has one of. It is never destroyed, so threads and static destructors can use it during exit.
// Threads that race may each construct one, so the constructor must do nothing else.
template <class Value>
class PerProcess {
 public:
  static Value& get() {
    return instances
        ->find_or_add([](const Instance& instance) { return !instance.generation.is_inherited(); },
                      [] { return Instance{}; })
        .value;
  }

 private:
  struct Instance {
    ForkGeneration generation;
    Value value;
  };

  static inline constinit support::NeverDestroyed<support::GrowOnlyList<Instance>> instances;
};

}  // namespace cuev::detail
