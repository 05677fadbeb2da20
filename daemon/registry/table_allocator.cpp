#include "daemon/registry/table_allocator.hpp"

#include <fcntl.h>

#include <map>
#include <random>

#include "daemon/base/linkable_memory.hpp"
#include "proto/liveness.hpp"
#include "support/format.hpp"
#include "support/system_error.hpp"

namespace cuev::daemon {
namespace {

constexpr std::uint32_t kHoldersPerEvent = 4;
constexpr std::uint32_t kFewestHolders = 1024;

// Preallocated, so that a shortage of memory is an error now and not a SIGBUS in some client later.
support::UniqueFd create_file(const proto::Layout& layout, bool linkable) {
  auto fd = linkable ? try_create_linkable_memory(layout.bytes()) : support::UniqueFd();
  if (!fd) fd = support::create_sealed_memory("cuev-table", layout.bytes());
  if (::fallocate(fd.get(), 0, 0, static_cast<off_t>(layout.bytes())) != 0) {
    support::throw_errno("allocate a table of {} bytes (see --max-events)", layout.bytes());
  }
  proto::take_daemon_lock(fd.get());
  return fd;
}

// Even slots first. CPUs fetch cache lines in pairs, and events made together are used together.
std::uint32_t nth_slot(std::uint32_t nth, std::uint32_t count) {
  const std::uint32_t evens = (count + 1) / 2;
  return nth < evens ? 2 * nth : 2 * (nth - evens) + 1;
}

std::uint64_t random_id() {
  std::random_device source;
  return std::uniform_int_distribution<std::uint64_t>(1, std::uint64_t{1} << 53)(source);
}

}  // namespace

TableAllocator::TableAllocator(std::uint32_t max_events, std::uint32_t max_clients, bool linkable)
    : TableAllocator(proto::Layout{max_events, std::max(kFewestHolders, max_events * kHoldersPerEvent),
                                   max_clients, true},
                     linkable) {}

TableAllocator::TableAllocator(proto::Layout layout, bool linkable)
    : fd_(create_file(layout, linkable)), table_(fd_.get(), layout), id_(random_id()) {}

TableAllocator::TableAllocator(support::UniqueFd fd, proto::Layout layout, std::uint64_t id)
    : fd_(std::move(fd)), table_(fd_.get(), layout), id_(id) {
  // A stored one has no seal, and reading beyond its end would be a SIGBUS.
  if (::lseek(fd_.get(), 0, SEEK_END) < static_cast<off_t>(layout.bytes()))
    throw Error("the table has been cut short");
}

// The other daemon may have died just after taking a holder entry.
void TableAllocator::free_all_but(const Taken& taken) {
  slots_ever_used_ = table_.layout().events;
  std::multimap<std::uint64_t, std::uint32_t> by_age;
  for (std::uint32_t nth = 0; nth < slots_ever_used_; ++nth) {
    const std::uint32_t slot = nth_slot(nth, slots_ever_used_);
    if (!taken.slots.contains(slot)) by_age.emplace(table_.status(slot).generation, slot);
  }
  for (const auto& [generation, slot] : by_age) free_slot(slot);

  const auto end_of = [](const auto& indices) { return indices.empty() ? 0 : *indices.rbegin() + 1; };
  holders_ever_used_ = std::max(table_.holders_used(), end_of(taken.holders));
  for (std::uint32_t holder = 0; holder < holders_ever_used_; ++holder) {
    if (!taken.holders.contains(holder)) free_holder_entry(holder);
  }
  for (; client_entries_ever_used_ < end_of(taken.client_entries); ++client_entries_ever_used_) {
    if (!taken.client_entries.contains(client_entries_ever_used_))
      free_client_entry(client_entries_ever_used_);
  }
}

void TableAllocator::forget_earlier_processes() {
  table_.header().stopped = 0;
  for (std::uint32_t slot = 0; slot < table_.layout().events; ++slot) {
    auto given_out = proto::HandleState::given_out;
    table_.issue(slot).handle_state.compare_exchange_strong(given_out, proto::HandleState::withdrawn);
  }
}

void TableAllocator::require_slot() const {
  if (slots_ever_used_ < table_.layout().events || !free_slots_.empty()) return;
  throw LimitExceeded(support::format(
      "the daemon already has its limit of {} events; close some, or start cuevd with a larger --max-events",
      table_.layout().events));
}

void TableAllocator::require_holder_entry() const {
  if (holders_ever_used_ < table_.layout().holders || !free_holders_.empty()) return;
  throw LimitExceeded(support::format(
      "events are already open {} times, the daemon's limit; close some, or start cuevd with a "
      "larger --max-events",
      table_.layout().holders));
}

LimitExceeded TableAllocator::too_many_clients() const {
  return LimitExceeded{support::format(
      "the daemon already has its limit of {} clients; end some, or start cuevd with a larger `ulimit -Hn`",
      table_.layout().clients)};
}

std::uint32_t TableAllocator::take_client_entry(const proto::ProcessInfo& who) {
  if (client_entries_ever_used_ == table_.layout().clients && free_client_entries_.empty())
    throw too_many_clients();
  if (free_client_entries_.empty()) free_client_entries_.push_back(client_entries_ever_used_++);
  const std::uint32_t index = free_client_entries_.back();
  free_client_entries_.pop_back();
  proto::write_client(table_.client_entry(index), who);
  return index;
}

proto::EventRef TableAllocator::take_slot(std::uint64_t generation) {
  require_slot();
  if (const std::uint32_t count = table_.layout().events; slots_ever_used_ < count)
    free_slots_.push_front(nth_slot(slots_ever_used_++, count));
  const std::uint32_t slot = free_slots_.front();
  free_slots_.pop_front();
  return proto::EventState::begin(table_, slot, generation);
}

std::uint32_t TableAllocator::take_holder_entry(std::uint64_t client, std::uint32_t client_entry,
                                                const proto::EventRef& event) {
  require_holder_entry();
  if (free_holders_.empty()) free_holders_.push_back(holders_ever_used_++);
  const std::uint32_t index = free_holders_.back();
  free_holders_.pop_back();

  table_.header().holders_used = holders_ever_used_;
  proto::HolderEntry& holder = table_.holder(index);
  holder.last_ticket = 0;
  holder.waiting_for = 0;
  holder.blocked_on = 0;
  holder.recorder = 0;
  holder.leaving = 0;
  holder.left_writing = 0;
  holder.left = 0;
  holder.failed = 0;
  holder.has_waited = 0;
  holder.client_entry = client_entry;
  holder.slot = event.slot;
  holder.generation = event.generation;
  holder.client = client;
  return index;
}

void TableAllocator::add_to(proto::Snapshot& snapshot) const {
  const proto::Layout& layout = table_.layout();
  snapshot.usage.push_back({"events", slots_ever_used_ - free_slots_.size(), layout.events});
  snapshot.usage.push_back({"open_events", holders_ever_used_ - free_holders_.size(), layout.holders});
  snapshot.usage.push_back(
      {"clients", client_entries_ever_used_ - free_client_entries_.size(), layout.clients});
}

void TableAllocator::free_slot(std::uint32_t slot) { free_slots_.push_back(slot); }

void TableAllocator::free_holder_entry(std::uint32_t holder) {
  table_.holder(holder).client = 0;
  free_holders_.push_back(holder);
}

}  // namespace cuev::daemon
