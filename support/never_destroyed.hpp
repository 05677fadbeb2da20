#pragma once

#include <new>

#include "support/grow_only_list.hpp"

namespace cuev::support {

// A global that threads and static destructors can still use while the process exits.
template <class Value>
union NeverDestroyed {
  constexpr NeverDestroyed() : value() {}
  ~NeverDestroyed() {}

  Value* operator->() { return &value; }

  Value value;
};

inline constinit NeverDestroyed<GrowOnlyList<const void*>> leaked_objects;

// For an object that must never be destroyed, such as what a forked child has inherited. It stays reachable,
// so that a leak checker passes over it. This takes no lock.
inline void leak_on_purpose(const void* object) noexcept {
  try {
    leaked_objects->add(object);
  } catch (const std::bad_alloc&) {
    return;  // only a leak checker can tell
  }
}

}  // namespace cuev::support
