#include "client/stream_waits.hpp"

#include <unistd.h>

#include "client/process.hpp"

namespace cuev::detail {

pid_t this_thread_id() {
  thread_local pid_t id = 0;
  thread_local std::uint32_t depth = 0;
  const std::uint32_t now = fork_depth.load(std::memory_order_relaxed);
  if (std::exchange(depth, now) != now || id == 0) id = ::gettid();
  return id;
}

std::uint64_t StreamWaits::note(std::uint64_t ticket, std::uint64_t completed, const ContextView& view) {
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
  entry->view = &view;
  highest_ = std::max(highest_, ticket);
  if (!base_) base_ = state_.arm_gate(holder_);
  return *base_ + ticket;
}

std::vector<StreamWaits::Entry> StreamWaits::take_broken(bool all) {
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

bool StreamWaits::holds_work_back(std::uint64_t last_good) {
  const std::lock_guard lock(mutex_);
  return highest_ > last_good && !opened_;
}

void StreamWaits::open_gate() {
  const std::lock_guard lock(mutex_);
  if (base_ && !std::exchange(opened_, true)) proto::Gate(table_.gate(holder_)).open(*base_ + highest_);
}

void StreamWaits::retire() {
  open_gate();
  const std::lock_guard lock(mutex_);
  entries_.clear();
  retired_ = true;
}

}  // namespace cuev::detail
