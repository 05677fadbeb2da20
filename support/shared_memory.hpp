#pragma once

#include <boost/interprocess/mapped_region.hpp>
#include <cstddef>

#include "support/unique_fd.hpp"

namespace cuev::support {

using Mapping = boost::interprocess::mapped_region;

// Zeroed memory whose size is sealed, so that no holder can shrink it under the others.
UniqueFd create_sealed_memory(const char* label, std::size_t bytes);

// Maps part of `fd` for reading and writing. Never duplicates or closes the descriptor.
Mapping map_shared(int fd, std::size_t offset, std::size_t bytes);

// Zeroed pages that forked children share, and that a fork therefore never moves.
Mapping map_anonymous(std::size_t bytes);

// Starts taking a cache line from whichever core has it.
inline void prefetch_to_write(const void* address) {
#if defined(__x86_64__)
  asm volatile("prefetchw (%0)" : : "r"(address));  // the builtin gives a read prefetch without -mprfchw
#else
  __builtin_prefetch(address, 1);
#endif
}

// A value that forked processes share. It starts as zero bytes.
template <class Value>
class Shared {
 public:
  Value& operator*() const { return *static_cast<Value*>(memory_.get_address()); }
  Value* operator->() const { return &**this; }

 private:
  Mapping memory_ = map_anonymous(sizeof(Value));
};

}  // namespace cuev::support
