// A C handle is a number and not an address, so that a closed, mistyped or made-up one is refused without
// being read. Its low bits are a place in this table, and the rest are its type and a serial number.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

namespace cuev::detail {

class HandleTable {
 public:
  // `type` is not 0.
  static std::uint64_t add(std::uint8_t type, void* object);

  // Null unless the handle is open, and of that type.
  static void* find(std::uint8_t type, std::uint64_t handle) {
    const Entry* entry = entry_of(type, handle);
    return entry != nullptr && entry->handle.load(std::memory_order_acquire) == handle ? entry->object
                                                                                       : nullptr;
  }

  // The same, and closes it. Of two threads that try, one gets null.
  static void* remove(std::uint8_t type, std::uint64_t handle);

 private:
  // Set in every handle, so that one is never taken for a stream.
  static constexpr std::uint64_t kNoAddress = std::uint64_t{1} << 63;
  static constexpr int kPlaceBits = 22;
  static constexpr int kTypeBits = 8;
  static constexpr std::uint32_t kPlaces = 1 << kPlaceBits;
  static constexpr std::uint32_t kChunkSize = 1024;

  struct Entry {
    std::atomic<std::uint64_t> handle;
    void* object;
    std::uint32_t next_free;
  };
  struct Writer;

  static Entry* entry_at(std::uint32_t place) {
    Entry* chunk = chunks[place / kChunkSize].load(std::memory_order_acquire);
    return chunk != nullptr ? chunk + place % kChunkSize : nullptr;
  }

  static Entry* entry_of(std::uint8_t type, std::uint64_t handle) {
    const bool is_of_type = static_cast<std::uint8_t>(handle >> kPlaceBits) == type;
    return is_of_type ? entry_at(static_cast<std::uint32_t>(handle % kPlaces)) : nullptr;
  }

  // They never move or go, so `find` needs no lock.
  static inline std::array<std::atomic<Entry*>, kPlaces / kChunkSize> chunks{};
};

}  // namespace cuev::detail
