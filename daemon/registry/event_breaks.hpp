// The ways in which an event breaks, other than by its recorder's departure.
#pragma once

#include "daemon/registry/registry_state.hpp"

namespace cuev::daemon {

// A holder has broken the event itself, having lost its CUDA context or a stream.
void note_broken(RegistryState& state, ClientId client, std::uint64_t opening);

// The process that exported the `ipc` event has gone. The event carries on without its handle if it can.
void withdraw_handle(RegistryState& state, Object& event, proto::ProcessInfo exporter);
void withdraw_handles_of(RegistryState& state, const void* helper, const proto::ProcessInfo& exporter);

// For `cuevctl break`.
void break_by_name(RegistryState& state, std::string_view name, proto::ProcessInfo who);

}  // namespace cuev::daemon
