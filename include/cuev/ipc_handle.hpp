#pragma once

#include <array>
#include <bit>
#include <cstddef>

namespace cuev {

/// The 64 bytes of a `cudaIpcEventHandle_t`.
struct IpcHandle {
  std::array<std::byte, 64> bytes{};

  /// The same bytes as a `cudaIpcEventHandle_t` or a `CUipcEventHandle`.
  template <class Native>
  [[nodiscard]] Native as() const {
    return std::bit_cast<Native>(bytes);
  }

  friend bool operator==(const IpcHandle&, const IpcHandle&) = default;
};

}  // namespace cuev
