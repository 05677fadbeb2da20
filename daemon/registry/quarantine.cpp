#include "daemon/registry/quarantine.hpp"

#include "daemon/base/log.hpp"
#include "support/text.hpp"

namespace cuev::daemon {

Quarantine::Entry& Quarantine::entry_for(Object& event) {
  Entry& entry = entries_.try_emplace(&event, Entry{&event}).first->second;
  event.quarantined = true;
  return entry;
}

void Quarantine::add(Object& event, const proto::ProcessInfo& who, const char* cause) {
  if (!event.quarantined) {
    log::warn("{} is broken: pid {} ({}) {}", support::quote(event.name), who.pid,
              support::printable(who.program), cause);
  }
  entry_for(event).safe_from.reset();
  objects_.drop_name(event);
  objects_.state_of(event).wake();
}

void Quarantine::restore(Object& event, std::vector<ClientId> late_writers) {
  entry_for(event).late_writers = std::move(late_writers);
}

void Quarantine::tick(Clock::time_point now) {
  for (auto next = entries_.begin(); next != entries_.end();) {
    Entry& entry = next->second;
    Object& event = *entry.event;
    objects_.state_of(event).release_streams();
    const std::size_t writers = entry.late_writers.size();
    const bool over = is_over(entry, now);
    if (entry.late_writers.size() != writers) objects_.mark_changed(event);
    if (over && !event.in_use()) {
      next = entries_.erase(next);
      event.quarantined = false;
      objects_.free_if_unused(event);
    } else {
      ++next;
    }
  }
}

bool Quarantine::is_over(Entry& entry, Clock::time_point now) const {
  std::erase_if(entry.late_writers, [&](ClientId writer) { return !clients_.family_is_alive(writer); });
  if (!entry.late_writers.empty()) return false;
  if (!entry.safe_from) entry.safe_from = now + kTeardownGrace;
  return now >= *entry.safe_from;
}

}  // namespace cuev::daemon
