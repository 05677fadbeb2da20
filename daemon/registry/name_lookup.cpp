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
  const bool held = std::ranges::any_of(object.openings, [&](const Opening* opening) {
    return opening->holds_name && !state.clients.has_left(*opening);
  });
  const bool broken = object.is_event() && state.objects.state_of(object).broken();
  if (!broken && (object.keep || (held && !state.channels.has_given_up_name(object)))) return &object;
  state.objects.drop_name(object);
  state.objects.free_if_unused(object);
  return nullptr;
}

NotFound name_not_found(const RegistryState& state, std::string_view name, std::optional<proto::Kind> kind) {
  if (state.objects.names().contains(name))
    return NotFound("nothing has that name; this process has seen the last channel of that name end");
  SimilarNames similar(name);
  for (const auto& [other, object] : state.objects.names()) {
    if (!kind || noun(*kind) == noun(object->kind)) similar.consider(other);
  }
  return NotFound("nothing has that name" + similar.suggestion());
}

}  // namespace cuev::daemon
