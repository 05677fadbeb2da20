// Large host copies for the loader, and the memory that they use.
#include <malloc.h>
#include <nanobind/stl/vector.h>
#include <sys/mman.h>

#include <algorithm>
#include <climits>
#include <cstring>

#include "python/native/bindings.hpp"

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace cuev::python {
namespace {

#if defined(__x86_64__)
constexpr std::size_t kLine = 64;
constexpr std::size_t kPage = 4096;
constexpr std::size_t kPagesAtOnce = 4;

void stream_line(std::byte* to, const std::byte* from) {
  for (std::size_t at = 0; at < kLine; at += sizeof(__m128i)) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + at),
                     _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at)));
  }
}

// An ordinary store first reads its line, and memcpy avoids that only for sizes far above one sample's.
// The CPU prefetches within a page, so it goes through several side by side.
void copy_non_temporal(std::byte* to, const std::byte* from, std::size_t bytes) {
  std::size_t done = std::min(bytes, -reinterpret_cast<std::uintptr_t>(to) % kLine);
  std::memcpy(to, from, done);
  for (; bytes - done >= kPagesAtOnce * kPage; done += kPagesAtOnce * kPage) {
    for (std::size_t line = done; line < done + kPage; line += kLine) {
      for (std::size_t at = line; at < line + kPagesAtOnce * kPage; at += kPage)
        stream_line(to + at, from + at);
    }
  }
  for (; bytes - done >= kLine; done += kLine) stream_line(to + done, from + done);
  std::memcpy(to + done, from + done, bytes - done);
  _mm_sfence();  // a later release store does not order these
}
#else
void copy_non_temporal(std::byte* to, const std::byte* from, std::size_t bytes) {
  std::memcpy(to, from, bytes);
}
#endif

void gather(std::uintptr_t to, const std::vector<std::uintptr_t>& sources, std::size_t bytes_each) {
  const GilReleased released;
  for (const std::uintptr_t from : sources) {
    copy_non_temporal(reinterpret_cast<std::byte*>(to), reinterpret_cast<const std::byte*>(from), bytes_each);
    to += bytes_each;
  }
}

void prefer_huge_pages(std::uintptr_t address, std::size_t bytes) {
  const std::uintptr_t before = address % static_cast<std::uintptr_t>(::getpagesize());
  ::madvise(reinterpret_cast<void*>(address - before), before + bytes, MADV_HUGEPAGE);  // only a hint
}

[[maybe_unused]] constexpr std::size_t kLargestHeapBlock = 32 << 20;

// Setting either threshold stops glibc from adapting both, so neither is left below what it could reach.
void keep_freed_memory([[maybe_unused]] std::size_t bytes) {
#if defined(__GLIBC__)
  ::mallopt(M_MMAP_THRESHOLD, static_cast<int>(kLargestHeapBlock));
  ::mallopt(M_TRIM_THRESHOLD,
            static_cast<int>(std::clamp<std::size_t>(bytes, 2 * kLargestHeapBlock, INT_MAX)));
#endif
}

}  // namespace

void bind_host_memory(nb::module_& module) {
  module.def("gather", gather, "target"_a, "sources"_a, "bytes_each"_a);
  module.def("prefer_huge_pages", prefer_huge_pages, "address"_a, "size"_a);
  module.def("keep_freed_memory", keep_freed_memory, "size"_a);
}

}  // namespace cuev::python
