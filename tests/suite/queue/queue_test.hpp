#pragma once

#include <cstring>

#include "tests/harness/fixtures.hpp"

namespace cuev::test {

// An item of `bytes`, at least 8, that is its number over and over.
inline std::vector<std::byte> numbered_item(std::uint64_t number, std::size_t bytes = 8) {
  const std::vector<std::uint64_t> words(bytes / 8, number);
  const auto all = std::as_bytes(std::span(words));
  return {all.begin(), all.end()};
}

inline void put_number(const Queue& queue, std::uint64_t number, std::size_t bytes = 8) {
  queue.put(numbered_item(number, bytes), kLongTimeout);
}

// Checks that the whole item is that number.
inline std::uint64_t number_in(const QueueItem& item) {
  const QueuePart part = item.part();
  const auto* words = static_cast<const std::uint64_t*>(part.data);
  EXPECT_EQ(std::memcmp(words, words + 1, part.size - 8), 0);
  return *words;
}

inline std::uint64_t get_number(const Queue& queue) { return number_in(queue.get(kLongTimeout)); }

// A process that puts one item, and then waits to be killed.
inline Child fork_idle_producer(const Queue& queue, std::uint64_t number) {
  const Signal has_put;
  auto producer = fork_process([&] {
    put_number(queue, number);
    has_put.raise();
    wait_to_be_killed();
  });
  has_put.await();
  return producer;
}

}  // namespace cuev::test
