// What the registry does about an event that has never had a recorder, or a channel that has had no producer.
// Any holder may be meant for that, unless it has shown itself to be a waiter or a consumer. Once one such
// has left and no other remains, waits end as they do after a recorder's departure.
#include <algorithm>

#include "daemon/registry.hpp"

namespace cuev::daemon {

using proto::Health;

bool Registry::awaits_first_recorder(const Object& object) const {
  if (object.parts)
    return !object.parts->had_producer && state_of(*object.parts->ready).health() == Health::open;
  if (!object.is_event() || table_.table().issue(object.ref.slot).in_channel != 0) return false;
  const auto records = [&](const Hold* hold) { return table_.table().holder(hold->holder).recorder != 0; };
  return object.ending == Health::open && state_of(object).health() == Health::open &&
         std::none_of(object.holds.begin(), object.holds.end(), records);
}

bool Registry::may_become_recorder(const Hold& hold) const {
  if (hold.object->parts) return !hold.consumes;
  const proto::HolderEntry& holder = table_.table().holder(hold.holder);
  return holder.has_waited == 0 && holder.waiting_for == 0;
}

// A close says something only of the creator, since others may open an event just to look at it. With `keep`,
// recorders are expected to come and go, so there only the creator's death does.
void Registry::note_unrecorded_departure(const Hold& hold, Leaving how) {
  Object& object = *hold.object;
  if (how == Leaving::cancelled || !awaits_first_recorder(object) || !may_become_recorder(hold)) return;
  if (object.is_event() && table_.table().holder(hold.holder).recorder != 0) return;
  const Health ending = ending_of(hold, how);
  const bool died = ending == Health::lost;
  if (object.keep ? !(hold.created && died) : !(hold.created || died)) return;
  if (died || !unrecorded_.contains(&object)) unrecorded_[&object] = {clients_.at(hold.client).who, ending};
}

// Returns false while it cannot be told. Whoever has yet to open a token may be the recorder.
bool Registry::settle_unrecorded(Object& object, const Departure& departure) {
  const auto may_record = [&](const Hold* hold) { return may_become_recorder(*hold); };
  if (!awaits_first_recorder(object)) return true;
  if (object.users > 0 || std::any_of(object.holds.begin(), object.holds.end(), may_record)) return false;
  Object& event = object.parts ? *object.parts->ready : object;
  touch(event);
  event.ending = departure.ending;
  state_of(event).blame(departure.who);
  update_health(event);
  return true;
}

}  // namespace cuev::daemon
