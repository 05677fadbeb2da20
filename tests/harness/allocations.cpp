#include "tests/harness/allocations.hpp"

#include <cstdlib>
#include <new>

namespace {
thread_local std::size_t allocations = 0;
}

std::size_t cuev::test::allocations_on_this_thread() { return allocations; }

#ifdef CUEV_SANITIZED

// The sanitizer has its own `operator new`.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" __attribute__((visibility("default"))) void __sanitizer_malloc_hook(void* /*memory*/,
                                                                               std::size_t /*bytes*/) {
  ++allocations;
}

#else

void* operator new(std::size_t bytes) {
  ++allocations;
  if (void* memory = std::malloc(bytes > 0 ? bytes : 1)) return memory;
  throw std::bad_alloc();
}

void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*bytes*/) noexcept { std::free(memory); }

#endif
