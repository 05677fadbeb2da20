#pragma once

#include "daemon/registry/client_store.hpp"
#include "daemon/registry/object_store.hpp"

namespace cuev::daemon {

// The broken events. It keeps their streams released, and their slots from reuse while a late write can come.
class Quarantine {
 public:
  // The kernel drops a process's locks a moment before the driver stops its GPU work.
  static constexpr std::chrono::seconds kTeardownGrace{2};

  Quarantine(ObjectStore& objects, const ClientStore& clients) : objects_(objects), clients_(clients) {}

  // Takes the broken event's name away, and wakes its waiters. The log says that `who` did `cause`.
  void add(Object& event, const proto::ProcessInfo& who, const char* cause);

  // Until that client and all that it forked have ended, its GPU work may write to the event.
  void add_late_writer(Object& event, ClientId client) { entries_.at(&event).late_writers.push_back(client); }

  void tick(Clock::time_point now);

  [[nodiscard]] bool empty() const { return entries_.empty(); }
  [[nodiscard]] const std::vector<ClientId>& late_writers_of(const Object& event) const {
    return entries_.at(&event).late_writers;
  }
  void restore(Object& event, std::vector<ClientId> late_writers);

 private:
  struct Entry {
    Object* event;
    std::vector<ClientId> late_writers = {};
    std::optional<Clock::time_point> safe_from = {};
  };

  Entry& entry_for(Object& event);
  bool is_over(Entry& entry, Clock::time_point now) const;

  ObjectStore& objects_;
  const ClientStore& clients_;
  std::unordered_map<const Object*, Entry> entries_;
};

}  // namespace cuev::daemon
