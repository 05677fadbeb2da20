// Messages that are one number, sent and checked on a lane.
#pragma once

#include "tests/harness/lane.hpp"

namespace cuev::test {

inline void fill_and_publish(Lane& lane, Slot& slot, std::uint64_t value) {
  lane.store(slot.data(), value);
  slot.publish(lane.where(), sizeof value, std::as_bytes(std::span(&value, 1)));
}

inline void send(Lane& lane, const Producer& producer, std::uint64_t value) {
  Slot slot = producer.acquire(lane.where(), kPatience);
  fill_and_publish(lane, slot, value);
}

inline std::uint64_t metadata_of(const Message& message) {
  std::uint64_t value = 0;
  EXPECT_EQ(message.metadata().size(), sizeof value);
  std::ranges::copy(message.metadata().first(sizeof value), reinterpret_cast<std::byte*>(&value));
  return value;
}

// The result is there once the lane has finished.
inline const std::uint64_t& queue_receive(Lane& lane, const Consumer& consumer) {
  return lane.load(consumer.receive(lane.where(), kPatience).data());
}

inline std::uint64_t receive(Lane& lane, const Consumer& consumer) {
  const std::uint64_t& value = queue_receive(lane, consumer);
  lane.finish();
  return value;
}

}  // namespace cuev::test
