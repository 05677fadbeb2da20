#pragma once

#include "daemon/registry/channel_roles.hpp"
#include "daemon/registry/quarantine.hpp"
#include "daemon/registry/queue_store.hpp"
#include "daemon/registry/token_store.hpp"
#include "daemon/registry/unrecorded_events.hpp"

namespace cuev::daemon {

// The parts of the registry. Each uses only those before it, and `objects` reports what it frees to three
// later ones.
struct RegistryState {
  RegistryState(TableAllocator& allocator, Liveness alive)
      : table(allocator), clients(allocator, changes, std::move(alive)) {}
  RegistryState(const RegistryState&) = delete;
  RegistryState& operator=(const RegistryState&) = delete;

  TableAllocator& table;
  ChangeSet changes;
  ObjectStore objects{table, changes, [this](const Object& freed) {
                        channels.forget(freed);
                        unrecorded.forget(freed);
                        queues.forget(freed);
                      }};
  ClientStore clients;
  TokenStore tokens{objects, changes};
  Quarantine quarantine{objects, clients};
  UnrecordedEvents unrecorded{objects, clients};
  ChannelRoles channels{objects, clients};
  QueueStore queues{objects, clients, tokens};
};

}  // namespace cuev::daemon
