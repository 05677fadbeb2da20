#include "tools/ctl/snapshot_index.hpp"

#include <unistd.h>

#include <set>

#include "support/format.hpp"
#include "support/text.hpp"
#include "tools/ctl/processes.hpp"

namespace cuev::ctl {
namespace {

using proto::Health;

template <class Value>
std::vector<Value> values_at(const std::multimap<std::uint64_t, Value>& map, std::uint64_t key) {
  std::vector<Value> values;
  for (auto [entry, end] = map.equal_range(key); entry != end; ++entry) values.push_back(entry->second);
  return values;
}

}  // namespace

std::string Process::describe() const {
  return support::format("{} ({})",
                         pid != 0 ? support::format("pid {}", pid) : "a process in another PID namespace",
                         support::printable(program));
}

const char* name_of(Wait::By by) {
  return std::array{"thread", "loop", "stream"}.at(static_cast<std::size_t>(by));
}

const char* name_of(Health health) {
  return std::array{"open", "closed", "lost", "orphaned", "broken"}.at(
      static_cast<std::size_t>(std::min(health, Health::broken)));
}

SnapshotIndex::SnapshotIndex(DaemonSnapshot daemon) : daemon_(std::move(daemon)) {
  proto::Snapshot& rows = daemon_.snapshot;
  std::ranges::sort(rows.objects, {}, [](const Object& object) { return std::tie(object.name, object.id); });
  std::ranges::sort(rows.openings, {},
                    [](const Opening& opening) { return std::pair(opening.object, opening.client); });
  const auto key_of = [](const auto& client) { return client.pid != 0 ? client.pid : client.id << 32; };
  std::map<std::uint64_t, std::size_t> openings;
  for (const Opening& opening : rows.openings) ++openings[opening.client];
  for (const auto& client : rows.clients) {
    Process& process =
        processes_.try_emplace(key_of(client), Process{client.pid, client.program}).first->second;
    process.openings += openings[client.id];
    clients_[client.id] = &process;
  }
  for (const Object& object : rows.objects) {
    objects_[object.id] = &object;
    if (object.channel != 0) parts_.emplace(object.channel, &object);
    if (object.queue != 0) parts_.emplace(object.queue, &object);
  }
  find_roles();
  find_waits();
}

void SnapshotIndex::find_roles() {
  std::set<std::pair<const Process*, std::string_view>> seen;
  for (const Opening& opening : snapshot().openings) {
    Process* process = clients_.at(opening.client);
    if (!opening.role.empty() && seen.emplace(process, opening.role).second)
      process->roles.push_back(opening.role);
  }
}

// The words are on the same client's opening of the event's channel.
std::string_view SnapshotIndex::awaited_by(const Opening& opening) const {
  const Object* channel = channel_of(*objects_.at(opening.object));
  if (channel == nullptr) return {};
  for (const Opening& described : openings_of(*channel)) {
    if (described.client == opening.client && !described.awaited.empty()) return described.awaited;
  }
  return {};
}

void SnapshotIndex::find_waits() {
  for (const Opening& opening : snapshot().openings) {
    const Object& event = *objects_.at(opening.object);
    // A queue's wait goes on when the other side has closed.
    const bool open = event.health == Health::open || event.queue != 0;
    const bool for_a_ticket = opening.subject == proto::Subject::ticket;
    if (opening.waiting_for != 0 && (!for_a_ticket || (open && opening.waiting_for > event.completed))) {
      waits_.push_back({&process_of(opening), opening.in_loop ? Wait::By::loop : Wait::By::thread,
                        seconds_from_ms(opening.waiting_ms), &event, opening.waiting_for, opening.subject,
                        awaited_by(opening)});
    }
    const bool is_stuck = event.kind == proto::Kind::ipc && event.health == Health::broken &&
                          event.reason != proto::BreakReason::request &&
                          event.reason != proto::BreakReason::took_the_handle;
    if (opening.blocked_on > event.completed && (open || is_stuck)) {
      waits_.push_back({&process_of(opening), Wait::By::stream, seconds_from_ms(opening.blocked_ms), &event,
                        opening.blocked_on, proto::Subject::ticket, awaited_by(opening)});
    }
  }
  for (const auto& open : snapshot().pending_opens) {
    waits_.push_back({.process = clients_.at(open.client),
                      .by = Wait::By::thread,
                      .seconds = seconds_from_ms(open.waiting_ms),
                      .open = &open});
  }
  std::ranges::sort(waits_, std::greater(), &Wait::seconds);
  for (const Wait& wait : waits_) {
    if (wait.event != nullptr) waits_by_object_.emplace(owner_of(*wait.event).id, &wait);
  }
}

std::span<const Opening> SnapshotIndex::openings_of(const Object& object) const {
  const auto first = std::ranges::lower_bound(snapshot().openings, object.id, {}, &Opening::object);
  return {first, std::ranges::upper_bound(snapshot().openings, object.id, {}, &Opening::object)};
}

const Object* SnapshotIndex::channel_of(const Object& part) const {
  return part.channel != 0 ? objects_.at(part.channel) : nullptr;
}

const Object& SnapshotIndex::owner_of(const Object& event) const {
  const std::uint64_t owner = std::max(event.channel, event.queue);
  return *objects_.at(owner != 0 ? owner : event.id);
}

std::vector<const Process*> SnapshotIndex::side_of(const Object& queue, bool producers) const {
  std::vector<const Process*> processes;
  for (const Object* event : parts_of(queue)) {
    for (const Opening& opening : openings_of(*event)) {
      const Process* process = &process_of(opening);
      if (event->is_items == producers && opening.recorder && std::ranges::count(processes, process) == 0)
        processes.push_back(process);
    }
  }
  return processes;
}

std::vector<const Object*> SnapshotIndex::parts_of(const Object& channel) const {
  return values_at(parts_, channel.id);
}

std::vector<Consumer> SnapshotIndex::consumers_of(const Object& channel) const {
  std::vector<Consumer> consumers;
  const auto waits = waits_on(channel);
  for (const Object* part : parts_of(channel)) {
    if (part->is_ready) continue;
    const auto longest = std::ranges::find(waits, part, &Wait::event);
    // The table counts in hundredths of a second, and a wait that has just begun must not pass for none.
    const double holding_up = longest != waits.end() ? std::max((*longest)->seconds, 0.01) : 0;
    for (const Opening& opening : openings_of(*part)) {
      if (opening.recorder) consumers.push_back({&process_of(opening), part, holding_up});
    }
  }
  return consumers;
}

std::string_view SnapshotIndex::role_of(const Process& process, const Object& channel) const {
  for (const Opening& opening : openings_of(channel)) {
    if (&process_of(opening) == &process && !opening.role.empty()) return opening.role;
  }
  return process.roles.empty() ? std::string_view() : process.roles.front();
}

std::vector<const Wait*> SnapshotIndex::waits_on(const Object& object) const {
  return values_at(waits_by_object_, object.id);
}

bool SnapshotIndex::has_our_pids() const {
  return snapshot().daemon.asker_pid == static_cast<std::uint32_t>(::getpid());
}

bool SnapshotIndex::is_stopped(const Process& process) const {
  const auto found = has_our_pids() ? find_process(static_cast<pid_t>(process.pid)) : std::nullopt;
  return found && found->is_stopped;
}

std::vector<SnapshotIndex> index_snapshots(const Options& options) {
  std::vector<SnapshotIndex> indexes;
  for (DaemonSnapshot& found : snapshot_all(options)) indexes.emplace_back(std::move(found));
  return indexes;
}

}  // namespace cuev::ctl
