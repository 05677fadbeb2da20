// Messages that are one number, sent and checked on a stream.
#pragma once

#include "tests/harness/test_stream.hpp"

namespace cuev::test {

inline void fill_and_publish(TestStream& stream, Slot& slot, std::uint64_t value) {
  stream.store(slot.data(), value);
  slot.publish(stream.where(), sizeof value, std::as_bytes(std::span(&value, 1)));
}

inline void send(TestStream& stream, const Producer& producer, std::uint64_t value) {
  Slot slot = producer.acquire(stream.where(), kLongTimeout);
  fill_and_publish(stream, slot, value);
}

inline std::uint64_t metadata_of(const Message& message) {
  std::uint64_t value = 0;
  EXPECT_EQ(message.metadata().size(), sizeof value);
  std::ranges::copy(message.metadata().first(sizeof value), reinterpret_cast<std::byte*>(&value));
  return value;
}

// The result is there once the stream has finished.
inline const std::uint64_t& queue_receive(TestStream& stream, const Consumer& consumer) {
  return stream.load(consumer.receive(stream.where(), kLongTimeout).data());
}

inline std::uint64_t receive(TestStream& stream, const Consumer& consumer) {
  const std::uint64_t& value = queue_receive(stream, consumer);
  stream.finish();
  return value;
}

}  // namespace cuev::test
