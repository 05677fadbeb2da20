#pragma once

#include <array>
#include <bit>
#include <concepts>
#include <cstddef>

struct cudaIpcEventHandle_st;
struct CUipcEventHandle_st;

namespace cuev {

namespace detail {
template <class Type>
concept NativeIpcHandle =
    std::same_as<Type, cudaIpcEventHandle_st> || std::same_as<Type, CUipcEventHandle_st>;
}

/// The 64 bytes of an interprocess event's handle. Converts to and from `cudaIpcEventHandle_t` and
/// `CUipcEventHandle`.
struct IpcHandle {
  std::array<std::byte, 64> bytes{};

  IpcHandle() = default;

  template <detail::NativeIpcHandle Native>
  IpcHandle(const Native& native) : bytes(std::bit_cast<decltype(bytes)>(native)) {}

  template <detail::NativeIpcHandle Native>
  operator Native() const {
    return std::bit_cast<Native>(bytes);
  }

  friend bool operator==(const IpcHandle&, const IpcHandle&) = default;
};

}  // namespace cuev
