#include "daemon/server.hpp"

#include <fcntl.h>

#include <cuev/errors.hpp>

#include "daemon/log.hpp"
#include "proto/domain.hpp"
#include "proto/liveness.hpp"
#include "proto/socket_path.hpp"
#include "support/text.hpp"

namespace cuev::daemon {
namespace {

using namespace std::chrono_literals;
using boost::system::error_code;

constexpr auto kBusyTick = 20ms;
constexpr auto kQuietTick = 250ms;
// A profiler, or a CI job, waits for all that its program has started.
constexpr auto kUnattendedExit = 2s;
// Testing a lock walks the list of all of them, so a tick tests only this many.
constexpr std::size_t kLocksPerSweep = 64;
constexpr std::size_t kLongestProgram = sizeof(proto::ProgramName);

// The reason fits in a new socket's buffer.
void turn_away(int socket, const std::exception& reason) {
  proto::send_some(socket, proto::encode(proto::failure(0, reason)));
}

}  // namespace

Server::Server(ServerOptions options, DriverFiles& files)
    : Server(options, files, TableOwner(options.max_events, options.shares.clients)) {}

Server::Server(ServerOptions options, DriverFiles& files, TableOwner table)
    : options_(options),
      signals_(io_, SIGTERM, SIGINT),
      acceptor_(io_),
      ticker_(io_),
      table_(std::move(table)),
      service_(io_, table_, files, options.shares.buffers,
               [this](ClientId client, Answer answer) { send(client, std::move(answer)); }),
      domain_(proto::own_domain()) {}

// A worker's last results may still be queued here, and must go before the worker does.
Server::~Server() {
  try {
    io_.restart();
    io_.poll();
  } catch (const std::exception& error) {
    log::warn("while stopping: {}", error.what());
  }
}

void Server::run(Listener& listener) {
  listener_ = &listener;
  signals_.async_wait([this](const error_code& cancelled, int number) {
    if (cancelled) return;
    log::info("stopping on signal {}", number);
    hands_over_ = journal_.has_value();  // a standby may be between two connections
    io_.stop();
  });
  listen_on(listener.take_socket());
  // A client that has closed its objects and exited since the last daemon died must not be taken for dead.
  for (const support::Deadline backlog(1s); !backlog.passed() && io_.poll_one() != 0;) commit();
  if (!io_.stopped()) tick();
  do {
    commit();
  } while (io_.run_one() != 0);
  if (hands_over_) return listener.hand_over();
  end_journal();
  table_.table().header().stopped = table_.id();
}

bool Server::shut_down() {
  acceptor_.close();
  for (auto& [client, peer] : peers_) {
    if (hands_over_ && peer.greeted) {
      peer.connection->release();
    } else {
      peer.connection->close();
    }
    service_.hang_up(client);
  }
  io_.restart();
  for (const support::Deadline deadline(StandbyLinks::kLongestLag);
       standbys_.has_unsent() && !deadline.passed();)
    io_.run_one_for(kBusyTick);
  journal_.reset();
  standbys_.close();
  return service_.stop_workers(GpuWorker::kDriverTimeout);
}

void Server::listen_on(support::UniqueFd socket) {
  acceptor_.close();
  acceptor_.assign(boost::asio::local::stream_protocol(), socket.release());
  acceptor_.native_non_blocking(true);
  if (journal_) standbys_.send(Inheritance::kListener, fd_for(Inheritance::kListener));
  accept_paused_ = false;
  accept();
}

void Server::accept() {
  if (!spare_fd_) spare_fd_.reset(::open("/", O_PATH | O_CLOEXEC));
  acceptor_.async_accept([this](const error_code& error, Connection::Socket socket) {
    if (!acceptor_.is_open() || error == boost::asio::error::operation_aborted) return;
    if (error) {
      // Out of descriptors, most likely. Trying again at once would spin, so the next tick does.
      log::debug("cannot accept a client: {}", error.message());
      turn_away_for_want_of_descriptors();
      accept_paused_ = true;
      return;
    }
    admit(std::move(socket));
    accept();
  });
}

// Or they would hear nothing until their timeouts.
void Server::turn_away_for_want_of_descriptors() {
  spare_fd_.reset();
  for (int turned = 0; turned < SOMAXCONN; ++turned) {
    const support::UniqueFd socket(::accept4(acceptor_.native_handle(), nullptr, nullptr, SOCK_CLOEXEC));
    if (!socket) break;
    turn_away(
        socket.get(),
        LimitExceeded("the daemon is out of descriptors; close some buffers, or raise its `ulimit -n`"));
  }
}

void Server::admit(Connection::Socket socket) {
  if (peers_.size() >= options_.shares.clients) {
    return turn_away(socket.native_handle(), table_.too_many_clients());
  }
  add_peer(++last_client_, std::move(socket));
  if (peers_.size() == 1) tick();  // leave the quiet pace
}

Server::Peer& Server::add_peer(ClientId client, Connection::Socket socket) {
  Peer& peer = peers_[client];
  const bool connected = socket.is_open();
  if (connected) peer.who = proto::peer_of(socket.native_handle());
  peer.connection = std::make_shared<Connection>(
      std::move(socket),
      [this, client](const proto::Request& request) {
        on_request(client, request);
        commit();  // a holder entry that one request frees must not be taken by another in the same change
      },
      [this, client] { on_hang_up(client); });
  if (connected) peer.connection->start();
  return peer;
}

void Server::remove_peer(ClientId client) {
  touch(client);
  service_.remove_client(client);
  peers_.erase(client);
}

// A reply must not get ahead of the journal.
void Server::send(ClientId client, Answer answer) {
  const Peer& peer = peers_.at(client);
  if (!journal_ || !peer.greeted) return peer.connection->send(std::move(answer));
  peer.connection->queue(std::move(answer));
  touch(client);
}

void Server::on_request(ClientId client, const proto::Request& request) {
  Peer& peer = peers_.at(client);
  support::UniqueFd attached = request.has_fd ? peer.connection->take_fd() : support::UniqueFd();
  if (request.id != 0 && request.id <= peer.handled_before) return;
  peer.last_request = std::max(peer.last_request, request.id);
  touch(client);
  const bool looks_on = request.op == proto::Op::snapshot || request.op == proto::Op::break_by_name;
  if (!peer.greeted || looks_on) check_stranger(peer, request);
  // A monitor must not keep an idle daemon from exiting.
  if (looks_on) return service_.handle_onlooker(client, static_cast<std::uint32_t>(peer.who.pid), request);
  if (!peer.greeted && request.op == proto::Op::offer) {
    const auto pid = static_cast<std::uint32_t>(peer.who.pid);
    return service_.add_helper(release_peer(client), request.gpu, pid);
  }
  if (!peer.greeted && request.op == proto::Op::stand_by) return add_standby(client, request);
  last_busy_ = Clock::now();
  if (!peer.greeted) return greet(client, peer, request);
  peer.locked = true;
  service_.handle(client, request, std::move(attached));
}

// For a helper or a standby, which is no client.
Connection::Socket Server::release_peer(ClientId client) {
  service_.hang_up(client);
  return peers_.extract(client).mapped().connection->release();
}

// What this and `greet` throw ends the connection.
void Server::check_stranger(const Peer& peer, const proto::Request& request) const {
  if (peer.who.uid != ::geteuid()) {
    throw InvalidArgument(proto::other_user_message(listener_->path(), ::geteuid(), peer.who.uid));
  }
  proto::check_version(request.needs, "client", "daemon");
}

void Server::greet(ClientId client, Peer& peer, const proto::Request& request) {
  if (request.op != proto::Op::hello) throw InvalidArgument("the first message must be a hello");
  auto fd = std::make_shared<const support::UniqueFd>(proto::open_for_client(table_.fd(), client));
  const std::string program = request.program.substr(0, kLongestProgram);
  service_.add_client(client, {static_cast<std::uint32_t>(peer.who.pid), program});
  peer.greeted = true;
  const proto::Layout& layout = table_.table().layout();
  send(client, {{.id = request.id,
                 .table = table_.id(),
                 .client = client,
                 .events = layout.events,
                 .holders = layout.holders,
                 .clients = layout.clients,
                 .has_gates = layout.has_gates,
                 .wants_standby = wants_standby_in(request.domain)},
                std::move(fd)});
  log::debug("client {} is pid {} ({})", client, peer.who.pid, support::printable(program));
}

void Server::on_hang_up(ClientId client) {
  service_.hang_up(client);
  touch(client);
  if (peers_.at(client).locked) return remove_if_dead(client);
  remove_peer(client);
}

void Server::remove_if_dead(ClientId client) {
  const Peer& peer = peers_.at(client);
  if (!peer.locked || proto::process_is_alive(table_.fd(), client)) return;
  log::debug("client {} has gone", client);
  peer.connection->close();
  remove_peer(client);
}

// Finds the deaths that no socket told of, because some descendant still has it open.
void Server::sweep() {
  for (std::size_t left = std::min(kLocksPerSweep, peers_.size()); left > 0; --left) {
    const auto next = peers_.upper_bound(last_swept_);
    last_swept_ = (next != peers_.end() ? next : peers_.begin())->first;
    remove_if_dead(last_swept_);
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
  service_.set_displaced(displaced_);
  if (auto socket = listener_->take_socket()) {
    log::warn("the socket was deleted; listening on a new one");
    listen_on(std::move(socket));
  }
}

bool Server::has_idled_enough(Clock::time_point now) {
  if (!service_.idle()) last_busy_ = now;
  if (service_.registry().client_count() != 0) last_attended_ = now;
  if (options_.started_by_client && now - std::max(last_busy_, last_attended_) >= kUnattendedExit)
    return true;
  return options_.idle_exit > 0s && now - last_busy_ >= options_.idle_exit;
}

void Server::tick() {
  const auto now = Clock::now();
  if (now - socket_checked_ >= kQuietTick) {
    socket_checked_ = now;
    check_socket();
  }
  if (displaced_ && peers_.empty()) return io_.stop();
  sweep();
  service_.tick(now);
  if (std::exchange(accept_paused_, false)) accept();
  standbys_.drop_those_behind(now);
  if (has_idled_enough(now)) {
    log::info("stopping: nothing to hold for {:g} s", support::seconds(now - last_busy_));
    return io_.stop();
  }
  ticker_.expires_after(peers_.empty() && !service_.has_broken_events() ? kQuietTick : kBusyTick);
  ticker_.async_wait([this](const error_code& cancelled) {
    if (!cancelled && acceptor_.is_open()) tick();
  });
}

}  // namespace cuev::daemon
