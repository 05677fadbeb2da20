#include "daemon/registry/event_breaks.hpp"

#include <cuev/errors.hpp>

#include "daemon/registry/name_lookup.hpp"
#include "support/format.hpp"

namespace cuev::daemon {
namespace {

using proto::Kind;

std::vector<Object*> events_to_break(Object& object) {
  if (object.queue) return {object.queue->items, object.queue->room};
  return {object.parts ? object.parts->ready : &object};
}

// Processes can be stuck on an object whose name has gone, as after it was sent by token.
Object& find_to_break(RegistryState& state, std::string_view name) {
  if (Object* object = find_by_name(state, name)) return *object;
  std::vector<Object*> matches;
  for (auto& [id, object] : state.objects.all()) {
    if (object.name != name || object.openings.empty() || object.kind == Kind::buffer) continue;
    if (!object.is_part && !state.objects.state_of(*events_to_break(object).front()).broken())
      matches.push_back(&object);
  }
  if (matches.empty()) throw name_not_found(state, name, std::nullopt);
  if (matches.size() == 1) return *matches.front();
  throw InvalidArgument(support::format(
      "{} objects once had that name, and none has it now; end their processes", matches.size()));
}

}  // namespace

void note_broken(RegistryState& state, ClientId client, std::uint64_t opening) {
  const Opening* found = state.clients.find_opening(client, opening);
  if (found == nullptr || !found->object->is_event()) return;
  if (state.objects.state_of(*found->object).broken())
    state.quarantine.add(*found->object, state.clients.who(client), "can record no more");
}

void withdraw_handle(RegistryState& state, Object& event, proto::ProcessInfo exporter) {
  if (state.objects.state_of(event).withdraw_handle() || state.objects.state_of(event).broken()) return;
  exporter.reason = proto::BreakReason::took_the_handle;
  state.objects.state_of(event).break_for_good(exporter);
  state.quarantine.add(event, exporter, "exported it, and has ended");
}

void withdraw_handles_of(RegistryState& state, const void* helper, const proto::ProcessInfo& exporter) {
  for (auto& [id, object] : state.objects.all()) {
    if (object.kind == Kind::ipc && object.resources->helper == helper)
      withdraw_handle(state, object, exporter);
  }
}

// Recorders live on, so their late writes come out as they leave, like those of any broken event's.
void break_by_name(RegistryState& state, std::string_view name, proto::ProcessInfo who) {
  Object& object = find_to_break(state, name);
  if (object.kind == Kind::buffer)
    throw InvalidArgument("it is a buffer, which nobody waits for; use remove");
  who.reason = proto::BreakReason::request;
  for (Object* event : events_to_break(object)) {
    state.objects.state_of(*event).break_for_good(who);
    state.quarantine.add(*event, who, "asked for that");
  }
  // Consumers' events only end, which wakes the producer's thread. A break would also let its stream write
  // over slots that are still being read.
  for (const Object* part : object.parts ? object.parts->events() : std::vector<Object*>{}) {
    state.objects.state_of(*part).blame(who);
    state.objects.state_of(*part).end_without_recorder(proto::Health::lost, [] { return false; });
  }
  object.keep = false;
  state.objects.drop_name(object);
  state.objects.free_if_unused(object);
}

}  // namespace cuev::daemon
