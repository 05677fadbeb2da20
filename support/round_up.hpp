#pragma once

#include <cstdint>

namespace cuev::support {

// The least multiple of `unit` that holds `bytes`.
constexpr std::uint64_t round_up(std::uint64_t bytes, std::uint64_t unit) {
  return (bytes + unit - 1) / unit * unit;
}

}  // namespace cuev::support
