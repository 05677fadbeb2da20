#include "client/event/core/queued_waits.hpp"

#include <unistd.h>

#include "client/event/core/context_mapping.hpp"
#include "client/process/fork.hpp"
#include "support/thread_id.hpp"

namespace cuev::detail {

pid_t this_thread_id() {
  thread_local pid_t id = 0;
  thread_local ForkGeneration generation;
  if (id == 0 || generation.is_inherited()) {
    id = support::thread_id();
    generation = {};
  }
  return id;
}

std::uint64_t QueuedWaits::add(std::uint64_t ticket, std::uint64_t completed, const ContextMapping* mapping) {
  const pid_t thread_id = this_thread_id();
  const std::lock_guard lock(mutex_);
  auto entry = std::ranges::find(entries_, thread_id, &Entry::thread_id);
  if (entry == entries_.end()) {
    const auto is_over = [&](const Entry& other) { return other.ticket <= completed; };
    entries_.erase(std::remove_if(entries_.begin(), entries_.end(), is_over), entries_.end());
    entry = entries_.insert(entries_.end(), {thread_id, ::pthread_self()});
  }
  entry->last_order = ++wait_order;
  if (entry->ticket <= completed) entry->first_order = entry->last_order;
  entry->ticket = std::max(entry->ticket, ticket);
  entry->mapping = mapping;
  highest_ = std::max(highest_, ticket);
  if (!base_) base_ = state_.arm_gate(holder_);
  return *base_ + ticket;
}

bool QueuedWaits::has_ipc_wait() const {
  const ContextMapping* mapping = ipc_context_;
  return mapping != nullptr && mapping->has_queued_wait(opening_);
}

bool QueuedWaits::has_stuck_a_stream() const {
  const proto::Progress progress = state_.observe();
  return progress.health == proto::Health::broken && highest_ipc_wait_ > progress.completed && has_ipc_wait();
}

std::vector<QueuedWaits::Entry> QueuedWaits::take_broken(bool all) {
  const std::lock_guard lock(mutex_);
  if (entries_.empty() || !state_.broken()) return {};
  state_.release_streams();  // whoever broke it may be stopped
  const std::uint64_t last_good = state_.observe().completed;
  const auto broken = std::partition(entries_.begin(), entries_.end(),
                                     [&](const Entry& entry) { return !all && entry.ticket <= last_good; });
  std::vector<Entry> taken(broken, entries_.end());
  entries_.erase(broken, entries_.end());
  return taken;
}

bool QueuedWaits::holds_work_back(std::uint64_t last_good) {
  const std::lock_guard lock(mutex_);
  return highest_ > last_good && !opened_;
}

void QueuedWaits::open_gate() {
  const std::lock_guard lock(mutex_);
  if (base_ && !std::exchange(opened_, true)) proto::Gate(table_.gate(holder_)).open(*base_ + highest_);
}

void QueuedWaits::retire() {
  open_gate();
  const std::lock_guard lock(mutex_);
  entries_.clear();
  retired_ = true;
}

}  // namespace cuev::detail
