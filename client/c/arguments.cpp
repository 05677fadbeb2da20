#include "client/c/arguments.hpp"

#include <algorithm>
#include <cstring>

#include "driver/stream_handle.hpp"
#include "support/format.hpp"

namespace cuev::detail::c {
namespace {

// A size beyond it is taken for memory that was never set.
constexpr std::size_t kLargestOptions = 256;

// The check costs a system call, so each stream that passes is remembered.
std::array<std::atomic<cuev_stream>, 251> checked_streams{};

}  // namespace

Stream stream_of(cuev_stream stream) {
  const auto address = reinterpret_cast<std::uintptr_t>(stream);
  std::atomic<cuev_stream>& checked = checked_streams[address % checked_streams.size()];
  if (address <= reinterpret_cast<std::uintptr_t>(CU_STREAM_PER_THREAD) ||
      checked.load(std::memory_order_relaxed) == stream)
    return stream;
  if (stream == CUEV_THREAD) throw InvalidArgument("this call needs a stream, and not CUEV_THREAD");
  if (!driver::may_be_a_stream(address))
    throw InvalidArgument(
        support::format("{:#x} is not a CUDA stream; check the order of the arguments", address));
  checked.store(stream, std::memory_order_relaxed);
  return stream;
}

void copy_options(const void* given, std::span<std::byte> known) {
  std::size_t size = 0;
  std::memcpy(&size, given, sizeof size);
  if (size < sizeof size || size > kLargestOptions || size % sizeof size != 0)
    throw InvalidArgument(support::format("the options have a size of {}; set it to their sizeof", size));
  const std::span bytes(static_cast<const std::byte*>(given), size);
  const std::size_t shared = std::min(size, known.size());
  if (std::ranges::any_of(bytes.subspan(shared), [](std::byte each) { return each != std::byte{}; }))
    throw InvalidArgument("the options set a field that libcuev " CUEV_VERSION " lacks; upgrade it");
  std::ranges::copy(bytes.first(shared), known.begin());
}

void check_flags(std::uint64_t flags, std::uint64_t allowed) {
  if ((flags & ~allowed) != 0)
    throw InvalidArgument(
        support::format("this call does not take the flags {:#x}; see cuev.h", flags & ~allowed));
}

void check_room_for_token(const char* token, std::size_t capacity) {
  required(token, "the place for the token");
  if (capacity < CUEV_TOKEN_BYTES)
    throw InvalidArgument(
        support::format("{} bytes are too few for a token; give it CUEV_TOKEN_BYTES", capacity));
}

}  // namespace cuev::detail::c
