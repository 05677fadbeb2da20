// The registry as records of the journal (daemon/standby/journal.hpp), and back.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "daemon/registry/registry_state.hpp"

namespace cuev::daemon {

nlohmann::json save_registry(const RegistryState& state);

// A merge patch of the records that `state.changes` has marked since the last call.
nlohmann::json take_registry_changes(RegistryState& state);

// Those of the kept objects in a saved registry, and those that it has as lost.
std::vector<std::string> kept_names(const nlohmann::json& saved);

// Gives the resources of the object with that id their memory back.
using AttachMemory = std::function<ResourcesPtr(std::uint64_t, ObjectResources)>;

// Fills an empty registry with what another daemon saved, and repairs what that one left half done in the
// table.
void restore_registry(RegistryState& state, const nlohmann::json& saved, const AttachMemory& attach_memory);

}  // namespace cuev::daemon
