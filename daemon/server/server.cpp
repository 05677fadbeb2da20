#include "daemon/server/server.hpp"

#include <cuev/errors.hpp>

#include "daemon/base/log.hpp"
#include "daemon/server/server_records.hpp"
#include "proto/domain.hpp"
#include "proto/liveness.hpp"
#include "proto/socket_path.hpp"
#include "support/format.hpp"
#include "support/text.hpp"

namespace cuev::daemon {
namespace {

using namespace std::chrono_literals;
using boost::system::error_code;

constexpr auto kBusyTick = 20ms;
constexpr auto kQuietTick = 250ms;
// A profiler, or a CI job, waits for all that its program has started.
constexpr auto kExitWithoutClients = 2s;
// Testing a lock walks the list of all of them, so a tick tests only this many.
constexpr std::size_t kLocksPerTick = 64;
constexpr std::size_t kLongestProgram = sizeof(proto::ProgramName);

// The last daemon may have greeted clients that it did not live to save, and their locks must stay theirs.
constexpr ClientId kClientsSkipped = 1 << 20;

}  // namespace

Server::Server(ServerOptions options, DriverFiles& files)
    : Server(options, files,
             TableAllocator(options.max_events, options.limits.clients, options.stores_kept)) {}

Server::Server(ServerOptions options, DriverFiles& files, TableAllocator table)
    : options_(options),
      signals_(io_, SIGTERM, SIGINT),
      acceptor_(io_, [this](Connection::Socket socket) { admit(std::move(socket)); }),
      ticker_(io_),
      table_(std::move(table)),
      handler_(
          io_, table_, files, options.limits.buffers,
          [this](ClientId client, Response response) { replicator_.send(client, std::move(response)); },
          options.stores_kept),
      replicator_(table_, handler_, peers_, acceptor_),
      domain_(proto::own_domain()) {}

std::unique_ptr<Server> Server::take_over(ServerOptions options, DriverFiles& files,
                                          InheritedFds& inherited) {
  return inherit(options, files, inherited, true);
}

std::unique_ptr<Server> Server::resume(ServerOptions options, DriverFiles& files, InheritedFds& stored) {
  auto server = inherit(options, files, stored, false);
  if (server && !options.stores_kept) server->replicator_.end_journal();
  return server;
}

std::unique_ptr<Server> Server::inherit(ServerOptions options, DriverFiles& files, InheritedFds& inherited,
                                        bool has_clients) {
  nlohmann::json saved;
  Journal journal({inherited.take(InheritedFds::kJournal[0]), inherited.take(InheritedFds::kJournal[1])},
                  saved, options.stores_kept);
  if (saved.is_null()) return nullptr;
  const proto::Layout layout = saved.at("layout");
  options.limits.clients = std::min(options.limits.clients, layout.clients);
  std::unique_ptr<Server> server(new Server(
      options, files, TableAllocator(inherited.take(InheritedFds::kTable), layout, saved.at("table"))));
  server->has_had_standby_ = has_clients;
  if (!has_clients) server->table_.forget_earlier_processes();
  server->handler_.restore(
      saved, [&](std::uint64_t id) { return inherited.take_if_there(support::format("objects/{}", id)); });
  server->peers_.last_id = saved.at("last_client").get<ClientId>() + kClientsSkipped;
  server->replicator_.adopt_journal(std::move(journal));
  if (has_clients) {
    if (!options.stores_kept)
      server->handler_.registry().state().objects.lost_names().clear();  // or it would never idle
    server->restore_peers(saved, inherited);
  } else {
    server->handler_.registry().remove_all_clients(Clock::now());
  }
  server->replicator_.write_whole_state();
  return server;
}

void Server::restore_peers(const nlohmann::json& saved, InheritedFds& inherited) {
  const auto records = saved.at("peers").get<std::map<std::string, PeerRecord>>();
  for (const auto& [key, record] : records)
    restore_peer(std::stoull(key), record, inherited.take_if_there("peers/" + key));
  // Only now, since one client's request can answer another's.
  for (const auto& [key, record] : records) {
    const ClientId client = std::stoull(key);
    for (const std::string& line : record.unanswered) {
      if (!peers_.by_id.contains(client)) break;
      handler_.handle(client, proto::decode_request(line));
    }
  }
}

void Server::restore_peer(ClientId client, const PeerRecord& record, support::UniqueFd socket) {
  Peer& peer = add_peer(client, socket_from(io_, std::move(socket)));
  peer.greeted = true;
  peer.locked = record.locked;
  peer.handled_before = peer.last_request = record.last_request;
  // Its hello's reply cannot be sent twice: closing the second copy of the table would drop its lock.
  if (!peer.locked && !proto::process_is_alive(table_.fd(), client)) {
    peer.connection->close();
    return remove_peer(client);
  }
  try {
    for (const std::string& line : record.unsent) {
      const proto::ReceivedReply reply(line);
      auto memory =
          reply.has_fd() ? handler_.registry().memory_of(reply.as<proto::Opened>().object.id) : nullptr;
      if (reply.has_fd() && !memory) continue;
      peer.connection->queue_line(line, reply.id(), std::move(memory));
      replicator_.mark_changed(client);
    }
  } catch (const InvalidArgument&) {
    peer.connection->close();  // half of a reply had gone out
  }
}

// A worker's last results may still be queued here, and must go before the worker does.
Server::~Server() {
  try {
    io_.restart();
    io_.poll();
  } catch (const std::exception& error) {
    log::warn("while stopping: {}", error.what());
  }
}

void Server::note_lost(const std::vector<std::string>& names) {
  for (const std::string& name : names) handler_.registry().state().objects.lost_names().add(name);
}

void Server::run(Listener& listener) {
  listener_ = &listener;
  signals_.async_wait([this](const error_code& cancelled, int number) {
    if (cancelled) return;
    log::info("stopping on signal {}", number);
    was_signalled_ = true;
    io_.stop();
  });
  start_store(listener.path());
  listen_on(listener.take_socket());
  // A client that has closed its objects and exited since the last daemon died must not be taken for dead.
  for (const support::Deadline backlog(1s); !backlog.passed() && io_.poll_one() != 0;) replicator_.commit();
  if (!io_.stopped()) tick();
  do {
    replicator_.commit();
  } while (io_.run_one() != 0);
  // A standby may be between two connections.
  hands_over_ = was_signalled_ && has_had_standby_ && replicator_.has_journal();
  if (hands_over_) return listener.hand_over();
  if (!was_signalled_ || !replicator_.has_open_store() || handler_.idle()) replicator_.end_journal();
  table_.table().header().stopped = table_.id();
}

bool Server::shut_down() {
  acceptor_.close();
  for (auto& [client, peer] : peers_.by_id) {
    if (hands_over_ && peer.greeted) {
      peer.connection->release();
    } else {
      peer.connection->close();
    }
    handler_.hang_up(client);
  }
  io_.restart();
  for (const support::Deadline deadline(StandbyLinks::kLongestLag);
       replicator_.standbys().has_unsent() && !deadline.passed();)
    io_.run_one_for(kBusyTick);
  replicator_.hand_over();
  return handler_.gpus().stop(GpuWorker::kDriverTimeout);
}

// A daemon that will last as long as the job needs no files, and so leaves none.
void Server::start_store(const std::string& socket) {
  JobStore store(socket, table_.id());
  options_.stores_kept ? replicator_.use_store(std::move(store)) : store.remove();
}

void Server::listen_on(support::UniqueFd socket) {
  acceptor_.assign(std::move(socket));
  replicator_.listener_changed();
  acceptor_.resume();
}

void Server::admit(Connection::Socket socket) {
  if (peers_.by_id.size() >= options_.limits.clients) {
    return reject_connection(socket.native_handle(), table_.too_many_clients());
  }
  add_peer(++peers_.last_id, std::move(socket));
  if (peers_.by_id.size() == 1) tick();  // tick at the busy rate from now on
}

Peer& Server::add_peer(ClientId client, Connection::Socket socket) {
  Peer& peer = peers_.by_id[client];
  const bool connected = socket.is_open();
  if (connected) peer.who = proto::peer_of(socket.native_handle());
  peer.connection = std::make_shared<Connection>(
      std::move(socket),
      [this, client](const proto::Request& request) {
        on_request(client, request);
        // A holder entry that one request frees must not be taken by another in the same change.
        replicator_.commit();
      },
      [this, client] { on_hang_up(client); });
  if (connected) peer.connection->start();
  return peer;
}

void Server::remove_peer(ClientId client) {
  replicator_.mark_changed(client);
  handler_.remove_client(client);
  peers_.by_id.erase(client);
  // At once, or the step's end would come first, and leave the store's files.
  if (options_.started_by_client && peers_.by_id.empty() && replicator_.has_open_store() && handler_.idle())
    io_.stop();
}

void Server::on_request(ClientId client, const proto::Request& request) {
  Peer& peer = peers_.by_id.at(client);
  support::UniqueFd attached = request.has_fd ? peer.connection->take_fd() : support::UniqueFd();
  if (request.id != 0 && request.id <= peer.handled_before) return;
  peer.last_request = std::max(peer.last_request, request.id);
  replicator_.mark_changed(client);
  const bool inspects = RequestHandler::is_inspection(request);
  if (!peer.greeted || inspects) check_user_and_version(peer, request);
  // A monitor must not keep an idle daemon from exiting.
  if (inspects) return handler_.handle_inspector(client, static_cast<std::uint32_t>(peer.who.pid), request);
  if (const auto* offer = request.get_if<proto::OfferGpu>(); offer != nullptr && !peer.greeted) {
    const auto pid = static_cast<std::uint32_t>(peer.who.pid);
    return handler_.gpus().add_helper(release_peer(client), offer->gpu, pid);
  }
  if (const auto* standby = request.get_if<proto::StandBy>(); standby != nullptr && !peer.greeted)
    return add_standby(client, request.id, *standby);
  last_busy_ = Clock::now();
  if (!peer.greeted) return greet(client, peer, request);
  peer.locked = true;
  handler_.handle(client, request, std::move(attached));
}

// A client of an older release names no domain.
bool Server::wants_standby_in(const std::string& domain) {
  return options_.started_by_client && !domain.empty() && domain != domain_ &&
         !replicator_.standbys().covers(domain);
}

// One that was here before may come back before its old connection is seen to have closed.
void Server::add_standby(ClientId client, std::uint64_t request, const proto::StandBy& standby) {
  const bool is_wanted = standby.table != 0 ? standby.table == table_.id() && replicator_.has_journal()
                                            : wants_standby_in(standby.domain);
  if (standby.format != Journal::kFormat || !is_wanted) {
    return replicator_.send(
        client, {proto::failure(request, InvalidArgument("the daemon has no use for this standby"))});
  }
  replicator_.require_journal();
  has_had_standby_ = true;
  replicator_.add_standby(release_peer(client), standby.domain);
}

// For a helper or a standby, which is no client.
Connection::Socket Server::release_peer(ClientId client) {
  handler_.hang_up(client);
  return peers_.by_id.extract(client).mapped().connection->release();
}

// What this and `greet` throw ends the connection.
void Server::check_user_and_version(const Peer& peer, const proto::Request& request) const {
  if (peer.who.uid != ::geteuid()) {
    throw InvalidArgument(proto::other_user_message(listener_->path(), ::geteuid(), peer.who.uid));
  }
  proto::check_version(request.needs, "client", "daemon");
}

void Server::greet(ClientId client, Peer& peer, const proto::Request& request) {
  const auto* hello = request.get_if<proto::Hello>();
  if (hello == nullptr) throw InvalidArgument("the first message must be a hello");
  auto fd = std::make_shared<const support::UniqueFd>(proto::open_for_client(table_.fd(), client));
  const std::string program = hello->program.substr(0, kLongestProgram);
  handler_.add_client(client, {static_cast<std::uint32_t>(peer.who.pid), program});
  peer.greeted = true;
  const proto::Welcome welcome{table_.id(), client, table_.table().layout(), wants_standby_in(hello->domain)};
  replicator_.send(client, {{request.id, welcome}, std::move(fd)});
  log::debug("client {} is pid {} ({})", client, peer.who.pid, support::printable(program));
}

void Server::on_hang_up(ClientId client) {
  handler_.hang_up(client);
  replicator_.mark_changed(client);
  if (peers_.by_id.at(client).locked) return remove_if_dead(client);
  remove_peer(client);
}

void Server::remove_if_dead(ClientId client) {
  const Peer& peer = peers_.by_id.at(client);
  if (!peer.locked || proto::process_is_alive(table_.fd(), client)) return;
  log::debug("client {} has gone", client);
  peer.connection->close();
  remove_peer(client);
}

// Finds the deaths that no socket told of, because some descendant still has it open.
void Server::remove_dead_clients() {
  for (std::size_t left = std::min(kLocksPerTick, peers_.by_id.size()); left > 0; --left) {
    const auto next = peers_.by_id.upper_bound(last_checked_);
    last_checked_ = (next != peers_.by_id.end() ? next : peers_.by_id.begin())->first;
    remove_if_dead(last_checked_);
  }
}

// A cleaner of /tmp may delete it, and the next client would then start a second daemon, with other names.
void Server::check_socket() {
  try {
    listener_->restore();
    displaced_ = false;
  } catch (const AlreadyRunning&) {
    if (!std::exchange(displaced_, true))
      log::warn("the socket was deleted, and another daemon has taken it");
  } catch (const Error& error) {
    log::debug("cannot restore the socket: {}", error.what());
  }
  handler_.set_displaced(displaced_);
  if (auto socket = listener_->take_socket()) {
    log::warn("the socket was deleted; listening on a new one");
    listen_on(std::move(socket));
  }
}

bool Server::has_idled_enough(Clock::time_point now) {
  if (!handler_.idle()) last_busy_ = now;
  if (handler_.registry().client_count() != 0) last_had_client_ = now;
  if (options_.started_by_client && now - std::max(last_busy_, last_had_client_) >= kExitWithoutClients)
    return true;
  return options_.idle_exit > 0s && now - last_busy_ >= options_.idle_exit;
}

void Server::tick() {
  const auto now = Clock::now();
  if (now - socket_checked_ >= kQuietTick) {
    socket_checked_ = now;
    check_socket();
  }
  if (displaced_ && peers_.by_id.empty()) return io_.stop();
  remove_dead_clients();
  handler_.tick(now);
  acceptor_.resume();
  replicator_.standbys().drop_those_behind(now);
  if (has_idled_enough(now)) {
    log::info("stopping: nothing to hold for {:g} s", support::seconds(now - last_busy_));
    return io_.stop();
  }
  ticker_.expires_after(peers_.by_id.empty() && !handler_.has_broken_events() ? kQuietTick : kBusyTick);
  ticker_.async_wait([this](const error_code& cancelled) {
    if (!cancelled && acceptor_.is_open()) tick();
  });
}

}  // namespace cuev::daemon
