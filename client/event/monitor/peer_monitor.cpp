#include "client/event/monitor/peer_monitor.hpp"

#include "client/connection/session.hpp"
#include "client/event/core/event_core.hpp"
#include "proto/liveness.hpp"

namespace cuev::detail {
namespace {

using proto::Health;
using support::Clock;

constexpr int kRestPerWork = 20;

}  // namespace

PeerMonitor::PeerMonitor(const Session& session) : session_(session), table_(session.table()) {}

void PeerMonitor::watch(const EventSet& open_events) {
  const auto start = Clock::now();
  if (start < next_round_ || (round_ == 0 && !session_.daemon_has_ended())) return;
  ++round_;
  alive_.clear();
  follow(open_events);
  for (auto& [generation, event] : events_) update(event);
  const auto end = Clock::now();
  // The limit is for a process that was stopped in the middle of the round.
  next_round_ = end + std::min<Clock::duration>((end - start) * kRestPerWork, std::chrono::milliseconds(500));
}

// Makes the tracked events those of `open_events`.
void PeerMonitor::follow(const EventSet& open_events) {
  std::unordered_map<std::uint64_t, TrackedEvent> fresh;
  for (const auto& open : open_events) {
    const proto::EventRef ref = open->ref();
    if (const auto known = events_.find(ref.generation); known != events_.end()) {
      known->second.round = round_;
    } else {
      fresh.emplace(ref.generation,
                    TrackedEvent{.state = {table_, ref}, .issue = &table_.issue(ref.slot), .round = round_});
    }
  }
  std::erase_if(events_, [&](const auto& entry) { return entry.second.round != round_; });
  for (std::uint32_t index = 0; !fresh.empty() && index < table_.holders_used(); ++index) {
    const proto::HolderEntry& holder = table_.holder(index);
    const auto event = fresh.find(holder.generation);
    if (event != fresh.end() && holder.client != 0) event->second.holders.push_back(index);
  }
  events_.merge(fresh);
}

void PeerMonitor::update(TrackedEvent& event) {
  for (std::size_t i = event.holders.size(); i-- > 0;) {
    const std::uint32_t holder = event.holders[i];
    const bool records = table_.holder(holder).recorder != 0 || event.state.is_owned_by(holder);
    if (!records || !has_gone(holder)) continue;
    event.holders.erase(event.holders.begin() + static_cast<std::ptrdiff_t>(i));
    handle_departure(event, holder);
  }
  if (event.state.health() == Health::open && !has_recorder(event) && !may_get_recorder(event)) {
    // Another holder may have just said how the last recorder left.
    event.state.end_without_recorder(
        Health::orphaned, [&] { return event.state.health() != Health::open || has_recorder(event); });
  }
  const Health health = event.state.health();
  if (health == Health::broken) event.state.release_streams();
  // Whoever changed it may have died before waking the sleepers.
  if (std::exchange(event.announced, health) != health) event.state.wake();
}

void PeerMonitor::handle_departure(const TrackedEvent& event, std::uint32_t holder) {
  const proto::ProcessInfo who = proto::holder_of(table_, holder);
  if (event.state.break_if_unfinished(table_, holder, who)) return;
  const bool closed = table_.holder(holder).has_closed();
  if (event.state.health() != Health::open || (closed && event.issue->keep != 0)) return event.state.wake();
  event.state.blame(who);
  event.state.end_without_recorder(closed ? Health::closed : Health::lost,
                                   [&] { return has_recorder(event); });
}

bool PeerMonitor::has_gone(std::uint32_t holder) {
  if (table_.holder(holder).left != 0) return true;
  const auto [entry, unknown] = alive_.try_emplace(table_.holder(holder).client);
  if (unknown) entry->second = proto::process_is_alive(session_.table_fd(), entry->first);
  return !entry->second;
}

bool PeerMonitor::has_recorder(const TrackedEvent& event) const {
  return std::any_of(event.holders.begin(), event.holders.end(),
                     [&](std::uint32_t holder) { return table_.holder(holder).recorder != 0; });
}

// Any holder may start to record for another, unless it is itself asleep waiting for a record. Once the
// likely first recorder has left, as in daemon/registry/unrecorded_events.cpp, it is enough to have waited at
// all. Any close counts here, since only the daemon knew who the creator was.
bool PeerMonitor::may_get_recorder(const TrackedEvent& event) {
  if (event.issue->in_channel != 0) return false;
  int present = 0;
  bool awake = false;
  bool never_waited = false;
  bool likely_one_left = false;
  for (const std::uint32_t index : event.holders) {
    const proto::HolderEntry& holder = table_.holder(index);
    if (has_gone(index)) {
      likely_one_left = likely_one_left || holder.has_waited == 0;
      continue;
    }
    ++present;
    awake = awake || holder.waiting_for == 0 || holder.waiting_in_loop != 0;
    never_waited = never_waited || holder.has_waited == 0;
  }
  return present > 1 && awake && (never_waited || !likely_one_left || event.state.issued() != 0);
}

}  // namespace cuev::detail
