// The shared table. Clients and daemons of different releases map it together, so nothing here may move or
// change meaning: new fields take reserved bytes, and new regions go at the end.
//
//   region      one per   written by
//   ----------  --------  ---------------------------------------------------------------
//   Header      table     the daemon
//   PollerFutex 64        whoever changes an event that a poller listens to; they follow the header
//   Completed   event     the recording stream or thread; GPUs map it
//   Status      event     the daemon; rarely a new recorder or a sleeper
//   Issue       event     the recording thread; rarely the daemon or a poller
//   Handle      event     the daemon, once
//   HolderEntry opening   its one holder
//   ClientEntry client    the daemon, once
//   Gate        opening   its holder, and whoever breaks its event; GPUs map it
//   Failure     event     a holder that fails
//
// Regions start on 64 KiB boundaries. A gate is one word, and every other entry one cache line. There is no
// mutex, condition variable or allocator, because each of those hangs when a process dies inside it.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cuev/ipc_handle.hpp>

#include "support/shared_memory.hpp"

namespace cuev::proto {

using Word = std::atomic<std::uint64_t>;
using HalfWord = std::atomic<std::uint32_t>;
using Flag = std::atomic<std::uint8_t>;

inline constexpr std::size_t kLine = 64;

struct alignas(kLine) Header {
  Word stopped;           // the table's id once the daemon has stopped cleanly, which no stray write imitates
  HalfWord holders_used;  // no holder entry beyond these has ever been given out
};

// One futex for all the events that a process polls. Processes share them, which costs only needless looks.
struct alignas(kLine) PollerFutex {
  HalfWord wakes;
  HalfWord last_slot;  // of the event that woke it last; only a hint of where to look first
};

inline constexpr std::uint32_t kPollerFutexes = 64;

using ProgramName = std::array<std::atomic<char>, 32>;

struct alignas(kLine) CompletedLine {
  Word word;  // the event's base plus its newest completed ticket
};

struct alignas(kLine) StatusLine {
  Word generation;  // the id of the event that has the slot
  Word status;      // `Health` in the low byte; above it, how often a recorder has joined
  Word last_good;
  HalfWord epoch;  // what sleepers sleep on; odd while there may be one
  HalfWord culprit_pid;
  ProgramName culprit_program;
};

// The `completed` word orders streams as well as an `ipc` event's handle does, so the event can outlive the
// process that exported it. But whoever was given the handle knows nothing of the word.
enum class HandleState : std::uint32_t { exported = 0, given_out = 1, withdrawn = 2 };

struct alignas(kLine) IssueLine {
  Word issued;
  HalfWord owner;  // one more than the holder entry that is inside `record`, or 0
  HalfWord break_reason;

  // What the daemon knows, for the holders that carry on without it.
  Word base;
  HalfWord keep;
  HalfWord in_channel;  // or in a queue: only the daemon can give it a recorder

  // A bit for each futex.
  Word listening;      // those that the next record wakes
  Word ever_listened;  // those that any other change wakes

  HalfWord has_gates;         // some holder has armed its gate
  HalfWord culprit_upstream;  // the culprit is not the recorder, but one that the recorder waited for
  std::atomic<HandleState> handle_state;
};

struct alignas(kLine) HandleLine {
  IpcHandle handle;
};

// What a wait is for, beside a number.
enum class Subject : std::uint8_t {
  ticket = 0,
  turn = 1,       // to record that ticket, while somebody else is inside `record`
  consumers = 2,  // that many of them on a channel
  own_slot = 3,   // a slot for that message, which only its producer holds up
};

// CLOCK_MONOTONIC, cut to 32 bits. A difference is good for over a year.
using Centiseconds = std::chrono::duration<std::uint32_t, std::centi>;

inline std::uint32_t moment(std::chrono::steady_clock::time_point time) {
  return std::chrono::duration_cast<Centiseconds>(time.time_since_epoch()).count();
}

struct alignas(kLine) HolderEntry {
  Word client;
  Word generation;
  Word last_ticket;        // the newest ticket that this holder has put on a stream
  Word waiting_for;        // the ticket that a sleeping thread wants, or 0
  Word blocked_on;         // the newest ticket that a stream has been made to wait for
  HalfWord waiting_since;  // a `moment`
  HalfWord blocked_since;
  HalfWord slot;
  HalfWord client_entry;
  Flag recorder;
  Flag leaving;       // the holder has closed, or is exiting normally
  Flag left_writing;  // a channel's producer closed with writes that no ticket covers
  Flag left;          // the close has retired, whether or not the daemon hears of it
  std::atomic<Subject> waiting_subject;
  Flag waiting_in_loop;  // no thread is held up by that wait alone
  Flag failed;           // however the holder leaves, it counts as a death
  Flag has_waited;       // so it is not taken for the event's first recorder

  // Whether a holder that has gone did not die. Only the daemon can know that it asked to close.
  [[nodiscard]] bool has_closed(bool asked_to_close = false) const {
    return (asked_to_close || leaving != 0) && failed == 0;
  }
};

struct alignas(kLine) ClientEntry {
  HalfWord pid;
  ProgramName program;
};

// What a holder failed with. It counts only while that pid is the event's culprit.
struct alignas(kLine) FailureLine {
  Word generation;
  HalfWord pid;
  std::array<std::atomic<char>, 52> text;
};

static_assert(Word::is_always_lock_free && HalfWord::is_always_lock_free);
static_assert(sizeof(Header) == kLine && offsetof(Header, stopped) == 0 &&
              offsetof(Header, holders_used) == 8);
static_assert(sizeof(PollerFutex) == kLine && offsetof(PollerFutex, wakes) == 0 &&
              offsetof(PollerFutex, last_slot) == 4);
static_assert(sizeof(CompletedLine) == kLine && offsetof(CompletedLine, word) == 0);
static_assert(sizeof(StatusLine) == kLine && offsetof(StatusLine, generation) == 0 &&
              offsetof(StatusLine, status) == 8 && offsetof(StatusLine, last_good) == 16 &&
              offsetof(StatusLine, epoch) == 24 && offsetof(StatusLine, culprit_pid) == 28 &&
              offsetof(StatusLine, culprit_program) == 32);
static_assert(sizeof(IssueLine) == kLine && offsetof(IssueLine, issued) == 0 &&
              offsetof(IssueLine, owner) == 8 && offsetof(IssueLine, break_reason) == 12 &&
              offsetof(IssueLine, base) == 16 && offsetof(IssueLine, keep) == 24 &&
              offsetof(IssueLine, in_channel) == 28 && offsetof(IssueLine, listening) == 32 &&
              offsetof(IssueLine, ever_listened) == 40 && offsetof(IssueLine, has_gates) == 48 &&
              offsetof(IssueLine, culprit_upstream) == 52 && offsetof(IssueLine, handle_state) == 56);
static_assert(sizeof(HandleLine) == kLine && offsetof(HandleLine, handle) == 0);
static_assert(sizeof(HolderEntry) == kLine && offsetof(HolderEntry, client) == 0 &&
              offsetof(HolderEntry, generation) == 8 && offsetof(HolderEntry, last_ticket) == 16 &&
              offsetof(HolderEntry, waiting_for) == 24 && offsetof(HolderEntry, blocked_on) == 32 &&
              offsetof(HolderEntry, waiting_since) == 40 && offsetof(HolderEntry, blocked_since) == 44 &&
              offsetof(HolderEntry, slot) == 48 && offsetof(HolderEntry, client_entry) == 52 &&
              offsetof(HolderEntry, recorder) == 56 && offsetof(HolderEntry, leaving) == 57 &&
              offsetof(HolderEntry, left_writing) == 58 && offsetof(HolderEntry, left) == 59 &&
              offsetof(HolderEntry, waiting_subject) == 60 && offsetof(HolderEntry, waiting_in_loop) == 61 &&
              offsetof(HolderEntry, failed) == 62 && offsetof(HolderEntry, has_waited) == 63);
static_assert(sizeof(ClientEntry) == kLine && offsetof(ClientEntry, pid) == 0 &&
              offsetof(ClientEntry, program) == 4);
static_assert(sizeof(FailureLine) == kLine && offsetof(FailureLine, generation) == 0 &&
              offsetof(FailureLine, pid) == 8 && offsetof(FailureLine, text) == 12);

// Where the regions lie. The counts travel over the socket: no length is ever read from the table.
struct Layout {
  std::uint32_t events = 0;
  std::uint32_t holders = 0;
  std::uint32_t clients = 0;
  bool has_gates = false;  // the table goes on beyond the client entries

  static constexpr std::size_t kAlignment = std::size_t{64} * 1024;
  static constexpr std::size_t region(std::size_t lines) {
    return (lines * kLine + kAlignment - 1) / kAlignment * kAlignment;
  }

  [[nodiscard]] constexpr std::size_t completed_offset() const { return event_region_offset(0); }
  [[nodiscard]] constexpr std::size_t status_offset() const { return event_region_offset(1); }
  [[nodiscard]] constexpr std::size_t issue_offset() const { return event_region_offset(2); }
  [[nodiscard]] constexpr std::size_t handle_offset() const { return event_region_offset(3); }
  [[nodiscard]] constexpr std::size_t holder_offset() const { return event_region_offset(4); }
  [[nodiscard]] constexpr std::size_t client_offset() const { return holder_offset() + region(holders); }
  [[nodiscard]] constexpr std::size_t gate_offset() const { return client_offset() + region(clients); }
  [[nodiscard]] constexpr std::size_t gate_bytes() const {
    return region((holders * sizeof(Word) + kLine - 1) / kLine);
  }
  [[nodiscard]] constexpr std::size_t failure_offset() const { return gate_offset() + gate_bytes(); }
  [[nodiscard]] constexpr std::size_t bytes() const {
    return has_gates ? failure_offset() + region(events) : gate_offset();
  }

 private:
  [[nodiscard]] constexpr std::size_t event_region_offset(std::size_t index) const {
    return region(1) + index * region(events);
  }
};

class Table {
 public:
  Table(int fd, Layout layout) : layout_(layout), mapping_(support::map_shared(fd, 0, layout.bytes())) {}

  [[nodiscard]] const Layout& layout() const { return layout_; }
  [[nodiscard]] Header& header() const { return at<Header>(0, 0); }
  [[nodiscard]] PollerFutex* futexes() const { return &at<PollerFutex>(sizeof(Header), 0); }
  [[nodiscard]] std::uint32_t holders_used() const {
    return std::min(header().holders_used.load(), layout_.holders);
  }
  [[nodiscard]] CompletedLine& completed(std::uint32_t slot) const {
    return at<CompletedLine>(layout_.completed_offset(), slot);
  }
  [[nodiscard]] StatusLine& status(std::uint32_t slot) const {
    return at<StatusLine>(layout_.status_offset(), slot);
  }
  [[nodiscard]] IssueLine& issue(std::uint32_t slot) const {
    return at<IssueLine>(layout_.issue_offset(), slot);
  }
  [[nodiscard]] IpcHandle& handle(std::uint32_t slot) const {
    return at<HandleLine>(layout_.handle_offset(), slot).handle;
  }
  [[nodiscard]] HolderEntry& holder(std::uint32_t index) const {
    return at<HolderEntry>(layout_.holder_offset(), index);
  }
  [[nodiscard]] ClientEntry& client_entry(std::uint32_t index) const {
    return at<ClientEntry>(layout_.client_offset(), index);
  }
  [[nodiscard]] Word& gate(std::uint32_t holder) const { return at<Word>(layout_.gate_offset(), holder); }
  [[nodiscard]] FailureLine& failure(std::uint32_t slot) const {
    return at<FailureLine>(layout_.failure_offset(), slot);
  }

 private:
  template <class Line>
  [[nodiscard]] Line& at(std::size_t offset, std::uint32_t index) const {
    return reinterpret_cast<Line*>(static_cast<std::byte*>(mapping_.get_address()) + offset)[index];
  }

  Layout layout_;
  support::Mapping mapping_;
};

}  // namespace cuev::proto
