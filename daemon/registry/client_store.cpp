#include "daemon/registry/client_store.hpp"

namespace cuev::daemon {

void ClientStore::add(ClientId client, proto::ProcessInfo who) {
  const std::uint32_t client_entry = table_.take_client_entry(who);
  clients_.emplace(client, Client{std::move(who), client_entry});
  changes_.mark(ChangeSet::Section::clients, client);
}

void ClientStore::remove(ClientId client) {
  table_.free_client_entry(at(client).client_entry);
  clients_.erase(client);
  changes_.mark(ChangeSet::Section::clients, client);
}

Opening& ClientStore::add_opening(const Opening& opening) {
  Opening& stored = at(opening.client).openings.emplace(opening.id, opening).first->second;
  stored.object->openings.push_back(&stored);
  return stored;
}

Opening* ClientStore::find_opening(ClientId client, std::uint64_t id) {
  auto& openings = at(client).openings;
  const auto found = openings.find(id);
  return found != openings.end() ? &found->second : nullptr;
}

bool ClientStore::is_closing(const Opening& opening) const {
  return opening.object->is_event() && table_.table().holder(opening.holder).leaving != 0;
}

bool ClientStore::has_left(const Opening& opening) const {
  return is_closing(opening) || !alive_.process(opening.client);
}

proto::Health ClientStore::ending_of(const Opening& opening, Leaving how) const {
  const bool asked = how == Leaving::closed;
  const bool closed =
      opening.object->is_event() ? table_.table().holder(opening.holder).has_closed(asked) : asked;
  return closed ? proto::Health::closed : proto::Health::lost;
}

}  // namespace cuev::daemon
