#include "daemon/registry/name_lookup.hpp"

#include <algorithm>

#include "daemon/registry/similar_names.hpp"

namespace cuev::daemon {

// News of a close or a death may still be on its way, and a new run must never be given an old run's object.
Object* find_by_name(RegistryState& state, std::string_view name) {
  proto::check_name(name);
  const auto found = state.objects.names().find(name);
  if (found == state.objects.names().end()) return nullptr;
  Object& object = *found->second;
  state.queues.keep_only_if_needed(object);
  const bool held = std::ranges::any_of(object.openings, [&](const Opening* opening) {
    return opening->holds_name && !state.clients.has_left(*opening);
  });
  const bool broken = object.is_event() && state.objects.state_of(object).broken();
  if (!broken && (object.keep || (held && !state.channels.has_given_up_name(object)))) return &object;
  state.objects.drop_name(object);
  state.objects.free_if_unused(object);
  return nullptr;
}

proto::NameNotFound name_not_found(const RegistryState& state, std::string_view name,
                                   std::optional<proto::Kind> kind) {
  proto::NameHints hints{.saw_end = state.objects.names().contains(name),
                         .was_lost = state.objects.lost_names().all().contains(name)};
  if (!hints.saw_end && !hints.was_lost) {
    SimilarNames similar(name);
    for (const auto& [other, object] : state.objects.names()) {
      if (!kind || noun(*kind) == noun(object->kind)) similar.consider(other);
    }
    hints.similar_names = similar.best();
  }
  // Clients of earlier releases take the hints from after the message's first semicolon.
  const std::string message = "nothing has that name" + hints.text();
  return {message, std::move(hints)};
}

}  // namespace cuev::daemon
