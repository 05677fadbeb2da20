// The times of an event's recent records, for one that was created with timing: a host buffer that starts
// zeroed, in which ticket n has stamp n % kCount. As in the table, nothing here may move.
#pragma once

#include <optional>

#include "proto/table.hpp"

namespace cuev::proto {

// The recording thread writes the ticket and then the clock. The time follows, from that thread or its
// stream, before the ticket completes.
struct alignas(32) Timestamp {
  static constexpr std::uint64_t kCount = 1024;
  static constexpr std::uint64_t kHostClock = 0;

  struct Reading {
    std::uint64_t clock;
    std::uint64_t nanoseconds;
  };

  void begin(std::uint64_t new_ticket, std::uint64_t new_clock) {
    ticket = new_ticket;
    clock = new_clock;
  }

  // For a ticket that has completed. The ticket is read last, so a newer record that has touched the rest
  // shows.
  [[nodiscard]] std::optional<Reading> read(std::uint64_t wanted) const {
    const Reading reading{clock, nanoseconds};
    return ticket == wanted ? std::optional(reading) : std::nullopt;
  }

  Word ticket;
  Word clock;  // `kHostClock`, or the GPU's `clock_of`
  Word nanoseconds;
};

using TimestampRing = std::array<Timestamp, Timestamp::kCount>;

// FNV-1a of the UUID, which every release must compute alike.
constexpr std::uint64_t clock_of(std::string_view gpu) {
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const char letter : gpu) hash = (hash ^ static_cast<unsigned char>(letter)) * 0x100000001b3;
  return hash | 1;
}

static_assert(sizeof(Timestamp) == 32 && offsetof(Timestamp, ticket) == 0 &&
              offsetof(Timestamp, clock) == 8 && offsetof(Timestamp, nanoseconds) == 16);

}  // namespace cuev::proto
