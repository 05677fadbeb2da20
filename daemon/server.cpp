#include "daemon/server.hpp"

#include <cuev/errors.hpp>

#include "daemon/log.hpp"
#include "proto/liveness.hpp"
#include "proto/rendezvous.hpp"

namespace cuev::daemon {
namespace {

using namespace std::chrono_literals;
using boost::system::error_code;

constexpr auto kBusyTick = 20ms;
constexpr auto kQuietTick = 250ms;
constexpr auto kDriverPatience = 10s;
// Testing a lock walks the list of all of them, so a tick tests only this many.
constexpr std::size_t kLocksPerSweep = 64;

}  // namespace

Server::Server(ServerOptions options)
    : options_(options),
      signals_(io_, SIGTERM, SIGINT),
      acceptor_(io_),
      ticker_(io_),
      table_(options.max_events),
      service_(io_, table_, [this](ClientId client, Answer answer) {
        peers_.at(client).connection->send(std::move(answer));
      }) {}

// A worker's last results may still be queued here, and must go before the worker does.
Server::~Server() {
  try {
    io_.restart();
    io_.poll();
  } catch (const std::exception& error) {
    log::warn("while stopping: ", error.what());
  }
}

void Server::run(support::UniqueFd listener, std::string path) {
  path_ = std::move(path);
  acceptor_.assign(boost::asio::local::stream_protocol(), listener.release());
  signals_.async_wait([this](const error_code& cancelled, int number) {
    if (cancelled) return;
    log::info("stopping on signal ", number);
    io_.stop();
  });
  accept();
  tick();
  io_.run();
}

bool Server::shut_down() {
  table_.table().header().stopped = 1;
  acceptor_.close();
  for (auto& [client, peer] : peers_) {
    peer.connection->close();
    service_.hang_up(client);
  }
  return service_.stop_workers(kDriverPatience);
}

void Server::accept() {
  acceptor_.async_accept([this](const error_code& error, Connection::Socket socket) {
    if (!acceptor_.is_open()) return;
    if (error) {
      // Out of descriptors, most likely. Trying again at once would spin, so the next tick does.
      log::debug("cannot accept a client: ", error.message());
      accept_paused_ = true;
      return;
    }
    admit(std::move(socket));
    accept();
  });
}

void Server::admit(Connection::Socket socket) {
  last_busy_ = Clock::now();
  const ClientId client = ++last_client_;
  Peer& peer = peers_[client];
  peer.who = proto::peer_of(socket.native_handle());
  peer.connection = std::make_shared<Connection>(
      std::move(socket), [this, client](const proto::Request& request) { on_request(client, request); },
      [this, client] { on_hang_up(client); });
  peer.connection->start();
  if (peers_.size() == 1) tick();  // leave the quiet pace
}

void Server::on_request(ClientId client, const proto::Request& request) {
  Peer& peer = peers_.at(client);
  last_busy_ = Clock::now();
  if (!peer.greeted) return greet(client, peer, request);
  peer.locked = true;
  service_.handle(client, request);
}

// What this throws ends the connection.
void Server::greet(ClientId client, Peer& peer, const proto::Request& request) {
  if (peer.who.uid != ::geteuid()) {
    throw InvalidArgument(proto::other_user_message(path_, ::geteuid(), peer.who.uid));
  }
  if (request.op != proto::Op::hello) throw InvalidArgument("the first message must be a hello");
  auto fd = std::make_shared<const support::UniqueFd>(proto::open_for_client(table_.fd(), client));
  service_.add_client(client, {static_cast<std::uint32_t>(peer.who.pid), request.program});
  peer.greeted = true;
  const proto::Layout& layout = table_.table().layout();
  peer.connection->send({{.id = request.id,
                          .table = table_.id(),
                          .client = client,
                          .events = layout.events,
                          .seats = layout.seats},
                         std::move(fd)});
  log::debug("client ", client, " is pid ", peer.who.pid, " (", support::printable(request.program), ")");
}

void Server::on_hang_up(ClientId client) {
  service_.hang_up(client);
  if (peers_.at(client).locked) return remove_if_dead(client);
  service_.remove_client(client);
  peers_.erase(client);
}

void Server::remove_if_dead(ClientId client) {
  const Peer& peer = peers_.at(client);
  if (!peer.locked || proto::process_is_alive(table_.fd(), client)) return;
  log::debug("client ", client, " has gone");
  peer.connection->close();
  service_.remove_client(client);
  peers_.erase(client);
}

// Finds the deaths that no socket told of, because some descendant still has it open.
void Server::sweep() {
  for (std::size_t left = std::min(kLocksPerSweep, peers_.size()); left > 0; --left) {
    const auto next = peers_.upper_bound(last_swept_);
    last_swept_ = (next != peers_.end() ? next : peers_.begin())->first;
    remove_if_dead(last_swept_);
  }
}

void Server::tick() {
  const auto now = Clock::now();
  sweep();
  service_.tick(now);
  if (std::exchange(accept_paused_, false)) accept();
  if (!service_.idle()) last_busy_ = now;
  if (options_.idle_exit > 0s && now - last_busy_ >= options_.idle_exit) {
    log::info("stopping: nothing to hold for ", support::seconds(options_.idle_exit), " s");
    return io_.stop();
  }
  ticker_.expires_after(peers_.empty() && !service_.has_broken_events() ? kQuietTick : kBusyTick);
  ticker_.async_wait([this](const error_code& cancelled) {
    if (!cancelled && acceptor_.is_open()) tick();
  });
}

}  // namespace cuev::daemon
