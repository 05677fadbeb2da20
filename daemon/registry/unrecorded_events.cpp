#include "daemon/registry/unrecorded_events.hpp"

#include <algorithm>

namespace cuev::daemon {

using proto::Health;

bool UnrecordedEvents::awaits_first_recorder(const Object& object) const {
  if (object.parts)
    return !object.parts->had_producer && objects_.state_of(*object.parts->ready).health() == Health::open;
  if (!object.is_event() || object.is_part) return false;
  return object.ending == Health::open && objects_.state_of(object).health() == Health::open &&
         !objects_.has_recorder(object);
}

bool UnrecordedEvents::may_become_recorder(const Opening& opening) const {
  if (opening.object->parts) return !opening.consumes;
  const proto::HolderEntry& holder = objects_.holder_of(opening);
  return holder.has_waited == 0 && holder.waiting_for == 0;
}

// A close says something only of the creator, since others may open an event just to look at it. With `keep`,
// recorders are expected to come and go, so there only the creator's death does.
void UnrecordedEvents::note_departure(const Opening& opening, Leaving how) {
  const Object& object = *opening.object;
  if (how == Leaving::cancelled || !awaits_first_recorder(object) || !may_become_recorder(opening)) return;
  if (object.is_event() && objects_.holder_of(opening).recorder != 0) return;
  const Health ending = clients_.ending_of(opening, how);
  const bool died = ending == Health::lost;
  if (object.keep ? !(opening.created && died) : !(opening.created || died)) return;
  if (died || !departures_.contains(object.id()))
    departures_[object.id()] = {clients_.who(opening.client), ending};
}

void UnrecordedEvents::tick() {
  std::erase_if(departures_, [&](const auto& entry) {
    Object& object = objects_.all().at(entry.first);
    const bool settled = settle(object, entry.second);
    if (settled) objects_.mark_changed(object);
    return settled;
  });
}

// Returns false while it cannot be told. Whoever has yet to open a token may be the recorder.
bool UnrecordedEvents::settle(Object& object, const Departure& departure) {
  const auto may_record = [&](const Opening* opening) { return may_become_recorder(*opening); };
  if (!awaits_first_recorder(object)) return true;
  if (object.users > 0 || std::ranges::any_of(object.openings, may_record)) return false;
  Object& event = object.parts ? *object.parts->ready : object;
  objects_.mark_changed(event);
  event.ending = departure.ending;
  objects_.state_of(event).blame(departure.who);
  objects_.update_health(event);
  return true;
}

const UnrecordedEvents::Departure* UnrecordedEvents::departure_from(const Object& object) const {
  const auto found = departures_.find(object.id());
  return found != departures_.end() ? &found->second : nullptr;
}

}  // namespace cuev::daemon
