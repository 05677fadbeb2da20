// A channel's control memory: a host buffer that starts zeroed. As in the table, nothing here may move.
//
//   region         one per   written by
//   -------------  --------  ----------------------------------------------------------------------
//   RingHeader     channel   the producer; others only as they come and go
//   ConsumerEntry  consumer  its consumer, when it joins; the producer may finish that for it
//   MessageHeader  slot      the producer, before it records; ticket n has header n % slots
//   SlotLoans      slot      only in `latest` mode, where each slot has its own header: see loans.hpp
//   Cursor         consumer  its consumer
//
// A message header names its slot, because a slot that is dropped unpublished leaves its turn to the next.
#pragma once

#include <array>
#include <optional>

#include "proto/table.hpp"
#include "support/round_up.hpp"

namespace cuev::proto {

inline constexpr std::uint32_t kMaxConsumers = 64;

struct alignas(kLine) RingHeader {
  Word joins;
  Word first_consumer;  // the id of its `done` event
  Word finished;        // the producer has said that no more will come
  Word oldest_intact;   // the producer overwrites only messages before this one; 0 until it has said
  Word closed;          // the set of consumers that will receive no more
  Word arrived;         // how many of those who waited for the name need no message kept any more
  Word openings;        // of the channel in all processes, and one for each reason to report no loss
  Word last_ticket;     // of a producer that has left, unless with an error
};

constexpr std::uint64_t bit_of(std::uint64_t index) { return std::uint64_t{1} << index; }

struct ConsumerEntry {
  Word done;   // the id of the consumer's `done` event, whose ticket 1 stands for message `first`
  Word first;  // while the consumer is joining, that id with the top bit set
};

// The metadata follows it.
struct MessageHeader {
  std::uint64_t bytes;
  std::uint32_t slot;
  std::uint32_t metadata_bytes;
};

struct SlotLoans {
  Word ticket;  // of the message in the slot; 0 if it may not be borrowed
  alignas(kLine) std::array<Word, kMaxConsumers> loans;  // by consumer index
};

struct alignas(kLine) Cursor {
  static constexpr std::uint64_t kMostTracked = 256;

  Word received;  // the newest ticket; it stays until another consumer takes the entry
  Word wanted;    // the first ticket that a joining consumer asks for; 0 for the next to be published
  Word earlier;   // the furthest `received` of the entry's earlier consumers
  // Once it has closed: the tickets that it is done with, though it holds an older one. Only for small rings.
  std::array<Word, kMostTracked / 64> done_with;

  void note_done_with(std::uint64_t ticket) {
    done_with.at(ticket % kMostTracked / 64) |= bit_of(ticket % 64);
  }
  [[nodiscard]] bool is_done_with(std::uint64_t ticket) const {
    return (done_with.at(ticket % kMostTracked / 64) & bit_of(ticket % 64)) != 0;
  }
};

static_assert(sizeof(Cursor) == kLine && offsetof(Cursor, received) == 0 && offsetof(Cursor, wanted) == 8 &&
              offsetof(Cursor, earlier) == 16 && offsetof(Cursor, done_with) == 24);
static_assert(sizeof(SlotLoans) == kLine + 512 && offsetof(SlotLoans, ticket) == 0 &&
              offsetof(SlotLoans, loans) == kLine);
static_assert(sizeof(RingHeader) == kLine && offsetof(RingHeader, joins) == 0 &&
              offsetof(RingHeader, first_consumer) == 8 && offsetof(RingHeader, finished) == 16 &&
              offsetof(RingHeader, oldest_intact) == 24 && offsetof(RingHeader, closed) == 32 &&
              offsetof(RingHeader, arrived) == 40 && offsetof(RingHeader, openings) == 48 &&
              offsetof(RingHeader, last_ticket) == 56);
static_assert(sizeof(ConsumerEntry) == 16 && offsetof(ConsumerEntry, done) == 0 &&
              offsetof(ConsumerEntry, first) == 8);
static_assert(sizeof(MessageHeader) == 16 && offsetof(MessageHeader, bytes) == 0 &&
              offsetof(MessageHeader, slot) == 8 && offsetof(MessageHeader, metadata_bytes) == 12);

// It travels over the socket.
struct RingShape {
  static constexpr std::uint32_t kSlotsNeverLent = 2;

  std::uint64_t slots = 0;
  std::uint64_t slot_bytes = 0;
  std::uint64_t metadata_bytes = 0;
  bool latest = false;

  // Throws `InvalidArgument`. The sizes below cannot overflow once it has passed.
  void check() const;

  [[nodiscard]] std::size_t slot_stride() const { return support::round_up(slot_bytes, page_bytes()); }
  [[nodiscard]] std::size_t buffer_bytes() const { return slots * slot_stride(); }
  [[nodiscard]] std::size_t message_header_offset(std::uint64_t index) const {
    return sizeof(RingHeader) + kMaxConsumers * sizeof(ConsumerEntry) +
           index * support::round_up(sizeof(MessageHeader) + metadata_bytes, kLine);
  }
  [[nodiscard]] std::size_t loans_offset(std::uint64_t slot) const {
    return message_header_offset(slots) + slot * sizeof(SlotLoans);
  }
  [[nodiscard]] std::size_t cursor_offset(std::uint32_t consumer) const {
    return loans_offset(latest ? slots : 0) + consumer * sizeof(Cursor);
  }
  [[nodiscard]] std::size_t control_bytes() const { return cursor_offset(kMaxConsumers); }

 private:
  static std::size_t page_bytes() { return support::Mapping::get_page_size(); }
};

class Ring {
 public:
  Ring(int fd, RingShape shape)
      : shape_(shape), mapping_(support::map_shared(fd, 0, shape.control_bytes())) {}

  [[nodiscard]] const RingShape& shape() const { return shape_; }
  [[nodiscard]] RingHeader& header() const { return *at<RingHeader>(0); }
  [[nodiscard]] MessageHeader& message_header(std::uint64_t ticket_or_slot) const {
    return *at<MessageHeader>(shape_.message_header_offset(ticket_or_slot % shape_.slots));
  }
  [[nodiscard]] SlotLoans& loans_of(std::uint32_t slot) const {
    return *at<SlotLoans>(shape_.loans_offset(slot));
  }
  [[nodiscard]] Cursor& cursor(std::uint32_t index) const { return *at<Cursor>(shape_.cursor_offset(index)); }
  [[nodiscard]] static std::byte* metadata(MessageHeader& message_header) {
    return reinterpret_cast<std::byte*>(&message_header + 1);
  }
  [[nodiscard]] std::uint64_t occupant(std::uint32_t index) const { return consumer_entry(index).done; }

  // The newest ticket that any consumer has received, but for those now in the set of consumer entries
  // `left_out`.
  [[nodiscard]] std::uint64_t furthest_received(std::uint64_t left_out = 0) const;

  // Joining: enter, only then read `issued`, and settle, which reads `oldest_intact`. The producer raises
  // that, and only then looks for entries. So a message is either kept for the consumer, or not promised to
  // it.
  void enter(std::uint32_t index, std::uint64_t done, std::uint64_t wanted) const;

  // The consumer's first ticket, fixed by whoever comes first. None if the entry has changed hands.
  [[nodiscard]] std::optional<std::uint64_t> settle(std::uint32_t index, std::uint64_t done,
                                                    std::uint64_t issued) const;

 private:
  template <class Value>
  [[nodiscard]] Value* at(std::size_t offset) const {
    return reinterpret_cast<Value*>(static_cast<std::byte*>(mapping_.get_address()) + offset);
  }
  [[nodiscard]] ConsumerEntry& consumer_entry(std::uint32_t index) const {
    return at<ConsumerEntry>(sizeof(RingHeader))[index];
  }

  RingShape shape_;
  support::Mapping mapping_;
};

}  // namespace cuev::proto
