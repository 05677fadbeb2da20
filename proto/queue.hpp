// A queue's shared memory, and the rules that change it. Any process may stop or die between any two steps.
//
// Each producer writes its items into segments of its own. A segment is a host buffer, and for items with GPU
// data also a GPU buffer and an event. The control memory has an entry for each segment:
//
//   control memory                             a segment's host buffer
//   +--------------------------------+         +---------------------------------------+
//   | QueueHeader: tail, ...         |         | SegmentHeader                         |
//   +--------------------------------+         +---------------------------------------+
//   | SegmentEntry 0: published,     | ------> | Node 0, Node 1, ...  (a ring)         |
//   |                 taken          |         +---------------------------------------+
//   | SegmentEntry 1 ...             |         | each item's PartRecords and host data |
//   +--------------------------------+         +---------------------------------------+
//
// Items are numbered from 1, in the order of their puts. An entry's two counts go on from one segment to the
// next, so that they never repeat, and item `count` of an entry has node `count % nodes`.
#pragma once

#include <optional>
#include <span>

#include "proto/event_state.hpp"

namespace cuev::proto {

inline constexpr std::uint32_t kMaxSegments = 4096;

// Who has been given the queue, and has yet to show whether it will put or get.
enum Newcomers : std::uint32_t {
  kAnyNewcomer = 1,
  kStartingNewcomer = 2,  // it got a token so lately that it may still be starting
};

struct QueueHeader {
  alignas(kLine) Word tail;  // the newest item's number, its entry, and the low bit of that entry's count
  // The daemon writes these.
  alignas(kLine) HalfWord entries_used;
  HalfWord newcomers;
  Word segment_bytes;
  Word max_items;  // 0 if nobody has stated it
  Word max_bytes;
  // Whoever creates the queue writes this.
  HalfWord uses_ipc_events;
};

struct SegmentEntry {
  alignas(kLine) Word buffer;  // the id of the host buffer, or 0. The daemon writes it
  alignas(kLine) Word published;
  alignas(kLine) Word taken;
};

struct QueueMemory {
  QueueHeader header;
  std::array<SegmentEntry, kMaxSegments> entries;
};

// Its producer writes it before anybody else can open the buffer.
struct alignas(kLine) SegmentHeader {
  std::uint64_t nodes;
  std::uint64_t producer;    // a client
  std::uint64_t gpu_buffer;  // an id, or 0
  EventRef filled;           // whose tickets say that an item's GPU data is there
};

struct PartRecord {
  std::uint64_t offset;  // in the host buffer or the GPU buffer
  std::uint64_t size;
  std::uint64_t on_gpu;
};

struct alignas(kLine) Node {
  enum class Stage : std::uint64_t {
    free = 0,
    offered = 1,  // with the item's number
    claimed = 2,  // with the consumer's client
    reading = 3,  // with the slot of the consumer's event, whose word reaches `read_word` when it is done
  };

  static constexpr std::uint64_t state_of(Stage stage, std::uint64_t value) {
    return value << 2 | static_cast<std::uint64_t>(stage);
  }
  static constexpr Stage stage_in(std::uint64_t state) { return static_cast<Stage>(state & 3); }
  static constexpr std::uint64_t value_in(std::uint64_t state) { return state >> 2; }

  Word state;
  Word ticket;  // of `filled`, or 0
  Word read_word;
  // Only the producer and the consumer that has claimed it read these.
  std::uint64_t records;  // the offset of its `PartRecord`s
  std::uint64_t parts;
  std::uint64_t host_end;
  std::uint64_t gpu_end;
};

static_assert(offsetof(QueueHeader, tail) == 0 && offsetof(QueueHeader, entries_used) == 64 &&
              offsetof(QueueHeader, newcomers) == 68 && offsetof(QueueHeader, segment_bytes) == 72 &&
              offsetof(QueueHeader, max_items) == 80 && offsetof(QueueHeader, max_bytes) == 88 &&
              offsetof(QueueHeader, uses_ipc_events) == 96);
static_assert(sizeof(SegmentEntry) == 3 * kLine && offsetof(SegmentEntry, buffer) == 0 &&
              offsetof(SegmentEntry, published) == 64 && offsetof(SegmentEntry, taken) == 128 &&
              offsetof(QueueMemory, entries) == 128);
static_assert(sizeof(SegmentHeader) == kLine && offsetof(SegmentHeader, producer) == 8 &&
              offsetof(SegmentHeader, gpu_buffer) == 16 && offsetof(SegmentHeader, filled) == 24 &&
              sizeof(PartRecord) == 24);
static_assert(sizeof(Node) == kLine && offsetof(Node, ticket) == 8 && offsetof(Node, read_word) == 16 &&
              offsetof(Node, records) == 24 && offsetof(Node, parts) == 32);

// An entry's oldest item that nobody has claimed, as it was a moment ago.
struct QueueHead {
  Node* node = nullptr;
  std::uint64_t count = 0;
  std::uint64_t number = 0;
};

class QueueState {
 public:
  explicit QueueState(QueueMemory& memory) : memory_(&memory) {}

  [[nodiscard]] QueueHeader& header() const { return memory_->header; }
  [[nodiscard]] SegmentEntry& entry(std::uint32_t index) const { return memory_->entries[index]; }
  [[nodiscard]] std::uint32_t entries_used() const {
    return std::min(header().entries_used.load(), kMaxSegments);
  }

  // How many items have been put. By the time that it returns, each of them shows in its entry.
  [[nodiscard]] std::uint64_t put_count() const { return number_in(settled_tail()); }
  // It may be behind, but never ahead.
  [[nodiscard]] std::uint64_t taken_count() const;
  [[nodiscard]] std::uint64_t size() const;

  // Puts the item whose data `node` describes, unless the queue is full. One compare-and-swap both admits
  // and publishes it, so a producer never holds a place without filling it. `known_taken` is any earlier
  // `taken_count`, which this renews only if the queue seems full.
  [[nodiscard]] bool try_publish(std::uint32_t index, Node& node, std::uint64_t& known_taken) const;
  [[nodiscard]] bool is_full(std::uint64_t& known_taken) const {
    return is_full_at(put_count(), known_taken);
  }

  // None if there is none, or if the entry no longer has `buffer`, whose nodes these are.
  [[nodiscard]] std::optional<QueueHead> head_of(std::uint32_t index, std::uint64_t buffer,
                                                 std::span<Node> nodes) const;

  // Fails if another consumer came first. No number comes twice, so a stale head does no harm.
  [[nodiscard]] bool try_claim(std::uint32_t index, const QueueHead& head, std::uint64_t client) const;

  // Counts a claimed item as taken. Anybody may do that for its consumer, and more than once.
  void count_as_taken(std::uint32_t index, std::uint64_t count) const {
    entry(index).taken.compare_exchange_strong(count, count + 1);
  }

 private:
  static constexpr int kIndexBits = 12;
  static_assert(kMaxSegments == 1 << kIndexBits);
  static std::uint64_t number_in(std::uint64_t tail) { return tail >> (kIndexBits + 1); }

  [[nodiscard]] std::uint64_t settled_tail() const;
  [[nodiscard]] bool is_full_at(std::uint64_t put, std::uint64_t& known_taken) const;

  QueueMemory* memory_;
};

}  // namespace cuev::proto
