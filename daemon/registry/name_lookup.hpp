#pragma once

#include "daemon/registry/registry_state.hpp"

namespace cuev::daemon {

// Null if nothing has the name. It first frees a name whose holders have all left, or whose event is broken.
// Throws `InvalidArgument` if it is not a valid name.
Object* find_by_name(RegistryState& state, std::string_view name);

// Says that nothing has the name, and which names of that kind's noun, or of any, are like it.
proto::NameNotFound name_not_found(const RegistryState& state, std::string_view name,
                                   std::optional<proto::Kind> kind);

}  // namespace cuev::daemon
