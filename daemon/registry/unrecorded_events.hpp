#pragma once

#include "daemon/registry/client_store.hpp"
#include "daemon/registry/object_store.hpp"

namespace cuev::daemon {

// Events that have never had a recorder, and channels that have had no producer. Any holder may be meant for
// that, unless it has shown itself to be a waiter or a consumer. Once one such has left and no other remains,
// waits end as they do after a recorder's departure.
class UnrecordedEvents {
 public:
  struct Departure {
    proto::ProcessInfo who;
    proto::Health ending;
  };

  UnrecordedEvents(ObjectStore& objects, const ClientStore& clients) : objects_(objects), clients_(clients) {}

  // The opening must be out of its object's list already.
  void note_departure(const Opening& opening, Leaving how);

  // Ends those that nobody is left to record.
  void tick();

  void forget(const Object& object) { departures_.erase(object.id()); }

  // Null unless its likely recorder has left.
  [[nodiscard]] const Departure* departure_from(const Object& object) const;
  void restore(const Object& object, Departure departure) { departures_[object.id()] = std::move(departure); }

 private:
  [[nodiscard]] bool awaits_first_recorder(const Object& object) const;
  [[nodiscard]] bool may_become_recorder(const Opening& opening) const;
  bool settle(Object& object, const Departure& departure);

  ObjectStore& objects_;
  const ClientStore& clients_;
  std::unordered_map<std::uint64_t, Departure> departures_;  // by object
};

}  // namespace cuev::daemon
