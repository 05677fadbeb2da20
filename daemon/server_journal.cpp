// What the server does so that a standby can carry on (daemon/standby.hpp). Each handler, and each request,
// is one change. Its descriptors go to the standbys first, then its records to the journal, and then its
// replies to the clients. So a successor repeats what has no record, and resends what may have had no reply.
#include <fcntl.h>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "daemon/log.hpp"
#include "daemon/server.hpp"
#include "proto/liveness.hpp"

namespace cuev::proto {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Layout, events, holders, clients, has_gates)

}  // namespace cuev::proto

namespace cuev::daemon {
namespace {

using nlohmann::json;

// The last daemon may have greeted clients that it did not live to save, and their locks must stay theirs.
constexpr ClientId kClientsSkipped = 1 << 20;

StandbyLinks::Fd copy_of(int fd) {
  auto copy = std::make_shared<const support::UniqueFd>(::fcntl(fd, F_DUPFD_CLOEXEC, 0));
  return *copy ? copy : nullptr;
}

// Whether each of the records has a descriptor, by that descriptor's name.
std::map<std::string, bool> descriptors_in(const json& records) {
  std::map<std::string, bool> found;
  for (const char* section : {"objects", "peers"}) {
    if (!records.contains(section)) continue;
    for (const auto& entry : records.at(section).items())
      found[fmt::format("{}/{}", section, entry.key())] =
          !entry.value().is_null() && entry.value().at("has_fd");
  }
  return found;
}

}  // namespace

// A client of an older release names no domain.
bool Server::wants_standby_in(const std::string& domain) const {
  return options_.started_by_client && !domain.empty() && domain != domain_ && !standbys_.covers(domain);
}

// One that was here before may come back before its old connection is seen to have closed.
void Server::add_standby(ClientId client, const proto::Request& request) {
  if (request.format != Journal::kFormat ||
      (request.table != 0 ? request.table != table_.id() || !journal_ : !wants_standby_in(request.domain))) {
    return send(client,
                {proto::failure(request.id, InvalidArgument("the daemon has no use for this standby"))});
  }
  if (!journal_) {
    journal_.emplace();
    start_journal();
  }
  std::set<std::string> names = lent_;
  names.insert(
      {Inheritance::kTable, Inheritance::kListener, Inheritance::kJournal[0], Inheritance::kJournal[1]});
  standbys_.add(release_peer(client), request.domain, table_.id(), names,
                [this](const std::string& name) { return fd_for(name); });
}

StandbyLinks::Fd Server::fd_for(const std::string& name) {
  if (name == Inheritance::kTable) return copy_of(table_.fd());
  if (name == Inheritance::kListener) return copy_of(acceptor_.native_handle());
  const std::uint64_t id = std::stoull(name.substr(name.find('/') + 1));
  if (name.starts_with("objects/")) return service_.registry().memory_of(id);
  if (name.starts_with("peers/")) return copy_of(peers_.at(id).connection->fd());
  return {std::shared_ptr<void>(), &journal_->files().at(id)};  // no copy, which would drop the lock
}

void Server::touch(ClientId client) {
  if (journal_ && peers_.at(client).greeted) changed_peers_.insert(client);
}

json Server::record_of(ClientId client) {
  const auto found = peers_.find(client);
  if (found == peers_.end()) return nullptr;
  const Peer& peer = found->second;
  json unanswered = json::array();
  for (const proto::Request& request : service_.unanswered_of(client)) {
    if (request.op != proto::Op::snapshot) unanswered.push_back(proto::encode(request));
  }
  return {{"has_fd", peer.connection->fd() >= 0},
          {"locked", peer.locked},
          {"last_request", peer.last_request},
          {"unanswered", unanswered},
          {"unsent", peer.connection->unsent()}};
}

json Server::save() {
  json state = service_.registry().save();
  state.update({{"pid", ::getpid()},
                {"table", table_.id()},
                {"layout", table_.table().layout()},
                {"last_client", last_client_},
                {"peers", json::object()}});
  for (const auto& [client, peer] : peers_) {
    if (peer.greeted) state["peers"][std::to_string(client)] = record_of(client);
  }
  return state;
}

void Server::start_journal() {
  json state = save();
  lent_.clear();
  for (const auto& [name, has_fd] : descriptors_in(state)) {
    if (has_fd) lent_.insert(name);
  }
  try {
    journal_->rewrite(std::move(state));
  } catch (const Error&) {
    journal_.reset();
    throw;
  }
  service_.registry().track_changes(true);
}

void Server::commit() {
  if (!journal_ || (changed_peers_.empty() && !service_.registry().has_changes())) return;
  std::set<ClientId> answered = changed_peers_;
  write_changes();
  std::erase_if(answered, [&](ClientId client) {
    return !peers_.contains(client) || !peers_.at(client).connection->has_unsent();
  });
  for (const ClientId client : answered) {
    peers_.at(client).connection->flush();
    touch(client);
  }
  // A reply that came twice would keep its memory until the client next read.
  if (!changed_peers_.empty()) write_changes();
}

void Server::write_changes() {
  json patch = service_.registry().take_changes();
  patch["last_client"] = last_client_;
  for (const ClientId client : std::exchange(changed_peers_, {}))
    patch["peers"][std::to_string(client)] = record_of(client);
  const auto descriptors = descriptors_in(patch);
  for (const auto& [name, has_fd] : descriptors) {
    if (has_fd && lent_.insert(name).second) standbys_.send(name, fd_for(name));
  }
  try {
    journal_->wants_rewrite() ? journal_->rewrite(save()) : journal_->append(patch);
  } catch (const Error& error) {
    log::warn("doing without standbys: {}", error.what());
    return end_journal();
  }
  for (const auto& [name, has_fd] : descriptors) {
    if (!has_fd && lent_.erase(name) != 0) standbys_.send(name, nullptr);
  }
}

void Server::end_journal() {
  if (journal_) journal_->end();
  standbys_.close();
  journal_.reset();
  service_.registry().track_changes(false);
}

std::unique_ptr<Server> Server::succeed(ServerOptions options, DriverFiles& files, Inheritance& inheritance) {
  json state;
  Journal journal({inheritance.take(Inheritance::kJournal[0]), inheritance.take(Inheritance::kJournal[1])},
                  state);
  if (state.is_null()) return nullptr;
  const proto::Layout layout = state.at("layout");
  options.shares.clients = std::min(options.shares.clients, layout.clients);
  std::unique_ptr<Server> server(new Server(
      options, files, TableOwner(inheritance.take(Inheritance::kTable), layout, state.at("table"))));
  server->service_.restore(
      state, [&](std::uint64_t id) { return inheritance.take_if_there(fmt::format("objects/{}", id)); });
  server->last_client_ = state.at("last_client").get<ClientId>() + kClientsSkipped;
  server->journal_ = std::move(journal);
  for (const auto& entry : state.at("peers").items())
    server->restore_peer(std::stoull(entry.key()), entry.value(),
                         inheritance.take_if_there("peers/" + entry.key()));
  // Only now, since one client's request can answer another's.
  for (const auto& entry : state.at("peers").items()) {
    for (const json& line : entry.value().at("unanswered")) {
      if (!server->peers_.contains(std::stoull(entry.key()))) break;
      server->service_.handle(std::stoull(entry.key()), proto::decode_request(line.get<std::string>()));
    }
  }
  server->start_journal();
  return server;
}

void Server::restore_peer(ClientId client, const json& record, support::UniqueFd socket) {
  Peer& peer = add_peer(client, socket_from(io_, std::move(socket)));
  peer.greeted = true;
  record.at("locked").get_to(peer.locked);
  peer.handled_before = peer.last_request = record.at("last_request");
  // Its hello's reply cannot be sent twice: closing the second copy of the table would drop its lock.
  if (!peer.locked && !proto::process_is_alive(table_.fd(), client)) {
    peer.connection->close();
    return remove_peer(client);
  }
  try {
    for (const json& line : record.at("unsent")) {
      const proto::Reply reply = proto::decode_reply(line.get<std::string>());
      auto memory = reply.has_fd ? service_.registry().memory_of(reply.object) : nullptr;
      if (!reply.has_fd || memory) send(client, {reply, std::move(memory)});
    }
  } catch (const InvalidArgument&) {
    peer.connection->close();  // half of a reply had gone out
  }
}

}  // namespace cuev::daemon
