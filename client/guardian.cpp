#include "client/guardian.hpp"

#include "client/event_hold.hpp"
#include "proto/liveness.hpp"

namespace cuev::detail {
namespace {

using proto::Health;
using support::Clock;

constexpr int kRestPerWork = 20;

}  // namespace

Guardian::Guardian(const Session& session) : session_(session), table_(session.table()) {}

void Guardian::watch(const EventHolds& holds) {
  const auto start = Clock::now();
  if (start < next_round_ || (round_ == 0 && !session_.daemon_has_ended())) return;
  ++round_;
  alive_.clear();
  follow(holds);
  for (auto& [generation, ward] : wards_) look_after(ward);
  const auto end = Clock::now();
  // The limit is for a process that was stopped in the middle of the round.
  next_round_ = end + std::min<Clock::duration>((end - start) * kRestPerWork, std::chrono::milliseconds(500));
}

// Makes the wards those of `holds`.
void Guardian::follow(const EventHolds& holds) {
  std::unordered_map<std::uint64_t, Ward> fresh;
  for (const auto& hold : holds) {
    const proto::EventRef ref = hold->ref();
    if (const auto known = wards_.find(ref.generation); known != wards_.end()) {
      known->second.round = round_;
    } else {
      fresh.emplace(ref.generation,
                    Ward{.state = {table_, ref}, .facts = &table_.issue(ref.slot), .round = round_});
    }
  }
  std::erase_if(wards_, [&](const auto& entry) { return entry.second.round != round_; });
  for (std::uint32_t index = 0; !fresh.empty() && index < table_.holders_used(); ++index) {
    const proto::HolderEntry& holder = table_.holder(index);
    const auto ward = fresh.find(holder.generation);
    if (ward != fresh.end() && holder.client != 0) ward->second.holders.push_back(index);
  }
  wards_.merge(fresh);
}

void Guardian::look_after(Ward& ward) {
  for (std::size_t i = ward.holders.size(); i-- > 0;) {
    const std::uint32_t holder = ward.holders[i];
    const bool records = table_.holder(holder).recorder != 0 || ward.state.is_owned_by(holder);
    if (!records || !has_gone(holder)) continue;
    ward.holders.erase(ward.holders.begin() + static_cast<std::ptrdiff_t>(i));
    see_off(ward, holder);
  }
  if (ward.state.health() == Health::open && !has_recorder(ward) && !may_get_recorder(ward)) {
    // Another holder may have just said how the last recorder left.
    ward.state.end_without_recorder(
        Health::orphaned, [&] { return ward.state.health() != Health::open || has_recorder(ward); });
  }
  const Health health = ward.state.health();
  if (health == Health::broken) ward.state.release_streams();
  // Whoever changed it may have died before waking the sleepers.
  if (std::exchange(ward.announced, health) != health) ward.state.wake();
}

void Guardian::see_off(const Ward& ward, std::uint32_t holder) {
  const proto::ProcessInfo who = proto::holder_of(table_, holder);
  if (ward.state.break_if_unfinished(table_, holder, who)) return;
  const bool closed = table_.holder(holder).has_closed();
  if (ward.state.health() != Health::open || (closed && ward.facts->keep != 0)) return ward.state.wake();
  ward.state.blame(who);
  ward.state.end_without_recorder(closed ? Health::closed : Health::lost, [&] { return has_recorder(ward); });
}

bool Guardian::has_gone(std::uint32_t holder) {
  if (table_.holder(holder).left != 0) return true;
  const auto [entry, unknown] = alive_.try_emplace(table_.holder(holder).client);
  if (unknown) entry->second = proto::process_is_alive(session_.table_fd(), entry->first);
  return !entry->second;
}

bool Guardian::has_recorder(const Ward& ward) const {
  return std::any_of(ward.holders.begin(), ward.holders.end(),
                     [&](std::uint32_t holder) { return table_.holder(holder).recorder != 0; });
}

// Any holder may start to record for another, unless it is itself asleep waiting for a record. Once the
// likely first recorder has left, as in daemon/registry_unrecorded.cpp, it is enough to have waited at all.
// Any close counts here, since only the daemon knew who the creator was.
bool Guardian::may_get_recorder(const Ward& ward) {
  if (ward.facts->in_channel != 0) return false;
  int present = 0;
  bool awake = false;
  bool never_waited = false;
  bool likely_one_left = false;
  for (const std::uint32_t index : ward.holders) {
    const proto::HolderEntry& holder = table_.holder(index);
    if (has_gone(index)) {
      likely_one_left = likely_one_left || holder.has_waited == 0;
      continue;
    }
    ++present;
    awake = awake || holder.waiting_for == 0 || holder.waiting_in_loop != 0;
    never_waited = never_waited || holder.has_waited == 0;
  }
  return present > 1 && awake && (never_waited || !likely_one_left || ward.state.issued() != 0);
}

}  // namespace cuev::detail
