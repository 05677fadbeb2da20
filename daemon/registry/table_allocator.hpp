#pragma once

#include <cstdint>
#include <cuev/errors.hpp>
#include <deque>
#include <set>
#include <vector>

#include "proto/snapshot.hpp"

namespace cuev::daemon {

// Creates the table and hands out its slots, holder entries and client entries. What is free is known only
// here, never read from the table, which every client can write.
class TableAllocator {
 public:
  struct Taken {
    std::set<std::uint32_t> slots;
    std::set<std::uint32_t> holders;
    std::set<std::uint32_t> client_entries;
  };

  // `linkable` is as for `allocate_host_buffer`.
  TableAllocator(std::uint32_t max_events, std::uint32_t max_clients, bool linkable = false);

  // Another daemon's table, of which `free_all_but` must come first.
  TableAllocator(support::UniqueFd fd, proto::Layout layout, std::uint64_t id);
  void free_all_but(const Taken& taken);

  // For a table that no other process has. Its daemon may have stopped, and nobody is using a handle any
  // more.
  void forget_earlier_processes();

  [[nodiscard]] const proto::Table& table() const { return table_; }
  [[nodiscard]] int fd() const { return fd_.get(); }
  [[nodiscard]] std::uint64_t id() const { return id_; }

  // These throw `LimitExceeded` when nothing is free.
  void require_slot() const;
  void require_holder_entry() const;
  [[nodiscard]] LimitExceeded too_many_clients() const;

  proto::EventRef take_slot(std::uint64_t generation);
  std::uint32_t take_holder_entry(std::uint64_t client, std::uint32_t client_entry,
                                  const proto::EventRef& event);
  std::uint32_t take_client_entry(const proto::ProcessInfo& who);
  void free_slot(std::uint32_t slot);
  void free_holder_entry(std::uint32_t holder);
  void free_client_entry(std::uint32_t client_entry) { free_client_entries_.push_back(client_entry); }

  void add_to(proto::Snapshot& snapshot) const;

 private:
  TableAllocator(proto::Layout layout, bool linkable);

  support::UniqueFd fd_;
  proto::Table table_;
  std::uint64_t id_;
  std::uint32_t slots_ever_used_ = 0;
  std::uint32_t holders_ever_used_ = 0;
  std::uint32_t client_entries_ever_used_ = 0;
  std::deque<std::uint32_t> free_slots_;  // oldest first
  std::vector<std::uint32_t> free_holders_;
  std::vector<std::uint32_t> free_client_entries_;
};

}  // namespace cuev::daemon
