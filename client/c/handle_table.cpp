#include "client/c/handle_table.hpp"

#include <pthread.h>

#include <cuev/errors.hpp>
#include <mutex>

namespace cuev::detail {

// A forked child goes on using its parent's handles, so the lock is held over a fork.
struct HandleTable::Writer {
  static inline std::mutex mutex;
  static inline std::uint64_t serial = 0;
  static inline std::uint32_t used = 0;
  static inline std::uint32_t first_free = kPlaces;

  [[gnu::constructor]] static void hold_over_forks() {
    const auto unlock = [] { mutex.unlock(); };
    ::pthread_atfork([] { mutex.lock(); }, unlock, unlock);
  }

  static std::uint32_t take_place() {
    if (const std::uint32_t place = first_free; place != kPlaces) {
      first_free = entry_at(place)->next_free;
      return place;
    }
    if (used == kPlaces) throw LimitExceeded("this process has too many handles open; close some");
    if (used % kChunkSize == 0) chunks[used / kChunkSize] = new Entry[kChunkSize]();
    return used++;
  }
};

std::uint64_t HandleTable::add(std::uint8_t type, void* object) {
  const std::lock_guard lock(Writer::mutex);
  const std::uint32_t place = Writer::take_place();
  const std::uint64_t handle = (++Writer::serial << kTypeBits | type) << kPlaceBits | place | kNoAddress;
  Entry& entry = *entry_at(place);
  entry.object = object;
  entry.handle.store(handle, std::memory_order_release);
  return handle;
}

void* HandleTable::remove(std::uint8_t type, std::uint64_t handle) {
  const std::lock_guard lock(Writer::mutex);
  void* object = find(type, handle);
  if (object == nullptr) return nullptr;
  Entry& entry = *entry_of(type, handle);
  entry.handle = 0;
  entry.object = nullptr;
  entry.next_free = Writer::first_free;
  Writer::first_free = static_cast<std::uint32_t>(handle % kPlaces);
  return object;
}

}  // namespace cuev::detail
