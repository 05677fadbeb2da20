#include "daemon/server/replicator.hpp"

#include <fcntl.h>

#include "daemon/base/log.hpp"
#include "daemon/registry/registry_records.hpp"
#include "daemon/server/server_records.hpp"
#include "daemon/standby/standby.hpp"
#include "support/format.hpp"

namespace cuev::daemon {
namespace {

using nlohmann::json;

SharedFd copy_of(int fd) {
  auto copy = std::make_shared<const support::UniqueFd>(::fcntl(fd, F_DUPFD_CLOEXEC, 0));
  return *copy ? copy : nullptr;
}

// Whether each of the records has a descriptor, by that descriptor's name.
std::map<std::string, bool> descriptors_in(const json& records) {
  std::map<std::string, bool> found;
  for (const char* section : {"objects", "peers"}) {
    if (!records.contains(section)) continue;
    for (const auto& entry : records.at(section).items())
      found[support::format("{}/{}", section, entry.key())] =
          !entry.value().is_null() && entry.value().at("has_fd");
  }
  return found;
}

}  // namespace

void Replicator::require_journal() {
  if (journal_) return;
  journal_.emplace(store_.has_value());
  write_whole_state();
}

void Replicator::add_standby(Connection::Socket socket, const std::string& domain) {
  std::set<std::string> names = replicated_;
  names.insert(
      {InheritedFds::kTable, InheritedFds::kListener, InheritedFds::kJournal[0], InheritedFds::kJournal[1]});
  standbys_.add(std::move(socket), domain, table_.id(), names,
                [this](const std::string& name) { return fd_for(name); });
}

void Replicator::listener_changed() {
  if (journal_) standbys_.send(InheritedFds::kListener, fd_for(InheritedFds::kListener));
}

void Replicator::send(ClientId client, Response response) {
  open_store_if_needed();
  const Peer& peer = peers_.by_id.at(client);
  if (!journal_ || !peer.greeted) return peer.connection->send(std::move(response));
  peer.connection->queue(std::move(response));
  mark_changed(client);
}

// Before the reply that tells of the first kept object, since the step may end at once.
void Replicator::open_store_if_needed() {
  if (!store_ || store_->is_open()) return;
  const ObjectStore& objects = handler_.registry().state().objects;
  if (!store_->is_inherited() && !objects.has_ever_kept() && objects.lost_names().all().empty()) return;
  try {
    require_journal();
    store_->open(replicated_, [this](const std::string& name) { return fd_for(name); });
  } catch (const Error& error) {
    log::warn("{}", error.what());
  }
  if (store_->is_open()) return;
  log::warn("kept objects will end with this step, since /dev/shm cannot hold them");
  store_->remove();
  store_.reset();
}

void Replicator::send_descriptor(const std::string& name, const SharedFd& fd) {
  standbys_.send(name, fd);
  if (store_) store_->update(name, fd);
}

SharedFd Replicator::fd_for(const std::string& name) const {
  if (name == InheritedFds::kTable) return copy_of(table_.fd());
  if (name == InheritedFds::kListener) return copy_of(acceptor_.fd());
  const std::uint64_t id = std::stoull(name.substr(name.find('/') + 1));
  if (name.starts_with("objects/")) return handler_.registry().memory_of(id);
  if (name.starts_with("peers/")) return copy_of(peers_.by_id.at(id).connection->fd());
  return {std::shared_ptr<void>(), &journal_->files().at(id)};  // no copy, which would drop the lock
}

void Replicator::mark_changed(ClientId client) {
  if (journal_ && peers_.by_id.at(client).greeted) changed_peers_.insert(client);
}

json Replicator::record_of(ClientId client) const {
  const auto found = peers_.by_id.find(client);
  if (found == peers_.by_id.end()) return nullptr;
  const Peer& peer = found->second;
  PeerRecord record{.has_fd = peer.connection->fd() >= 0,
                    .locked = peer.locked,
                    .last_request = peer.last_request,
                    .unsent = peer.connection->unsent()};
  for (const proto::Request& request : handler_.pending().of(client)) {
    if (request.get_if<proto::TakeSnapshot>() == nullptr) record.unanswered.push_back(proto::encode(request));
  }
  return record;
}

json Replicator::save() const {
  json state = save_registry(handler_.registry().state());
  state.update({{"pid", ::getpid()},
                {"table", table_.id()},
                {"layout", table_.table().layout()},
                {"last_client", peers_.last_id},
                {"peers", json::object()}});
  for (const auto& [client, peer] : peers_.by_id) {
    if (peer.greeted) state["peers"][std::to_string(client)] = record_of(client);
  }
  return state;
}

void Replicator::write_whole_state() {
  json state = save();
  replicated_.clear();
  for (const auto& [name, has_fd] : descriptors_in(state)) {
    if (has_fd) replicated_.insert(name);
  }
  try {
    journal_->rewrite(std::move(state));
  } catch (const Error&) {
    journal_.reset();
    throw;
  }
  handler_.registry().state().changes.track(true);
}

void Replicator::commit() {
  open_store_if_needed();
  if (!journal_ || (changed_peers_.empty() && handler_.registry().state().changes.empty())) return;
  std::set<ClientId> answered = changed_peers_;
  write_changes();
  std::erase_if(answered, [&](ClientId client) {
    return !peers_.by_id.contains(client) || !peers_.by_id.at(client).connection->has_unsent();
  });
  for (const ClientId client : answered) {
    peers_.by_id.at(client).connection->flush();
    mark_changed(client);
  }
  // A reply that came twice would keep its memory until the client next read.
  if (!changed_peers_.empty()) write_changes();
}

void Replicator::write_changes() {
  json patch = take_registry_changes(handler_.registry().state());
  patch["last_client"] = peers_.last_id;
  for (const ClientId client : std::exchange(changed_peers_, {}))
    patch["peers"][std::to_string(client)] = record_of(client);
  const auto descriptors = descriptors_in(patch);
  for (const auto& [name, has_fd] : descriptors) {
    if (has_fd && replicated_.insert(name).second) send_descriptor(name, fd_for(name));
  }
  try {
    journal_->wants_rewrite() ? journal_->rewrite(save()) : journal_->append(patch);
  } catch (const Error& error) {
    log::warn("doing without standbys: {}", error.what());
    return end_journal();
  }
  for (const auto& [name, has_fd] : descriptors) {
    if (!has_fd && replicated_.erase(name) != 0) send_descriptor(name, nullptr);
  }
}

void Replicator::end_journal() {
  if (store_) store_->remove();  // first, since its step may be ending
  store_.reset();
  if (journal_) journal_->end();
  standbys_.close();
  journal_.reset();
  handler_.registry().state().changes.track(false);
}

void Replicator::hand_over() {
  store_.reset();
  journal_.reset();
  standbys_.close();
}

}  // namespace cuev::daemon
