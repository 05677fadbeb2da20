// The items of the queue scenario: a label, host data, and in some GPU data. The label fixes every byte.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <random>
#include <span>

namespace cuev::chaos {

// More than a new segment holds, on the host or a GPU.
inline constexpr std::size_t kLargestPart = 3 << 20;
using PartBytes = std::array<std::byte, kLargestPart>;

enum ItemPart : std::size_t { kLabelPart, kHostPart, kGpuPart };

struct ItemLabel {
  std::uint64_t id;
  std::uint64_t producer;  // differs for each process
  std::uint64_t host_bytes;
  std::uint64_t gpu_bytes;  // 0 if it has no such part
};

// Mostly small, so that kills land in the queue's rules and not only in its copies.
inline std::size_t random_part_size(std::mt19937_64& random) {
  const std::uint64_t dice = random() % 256;
  return random() % (dice == 0 ? kLargestPart : dice < 32 ? 32 << 10 : 256);
}

inline void fill_part(std::span<std::byte> bytes, std::uint64_t id, ItemPart part) {
  constexpr std::uint64_t step = 0x9e3779b97f4a7c15;
  std::uint64_t word = (id << 24 | part << 22) * step;
  for (; bytes.size() >= sizeof word; bytes = bytes.subspan(sizeof word), word += step)
    std::memcpy(bytes.data(), &word, sizeof word);
  std::ranges::fill(bytes, static_cast<std::byte>(word >> 56));
}

}  // namespace cuev::chaos
