#pragma once

#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>

#include "daemon/connection.hpp"
#include "daemon/descriptors.hpp"
#include "daemon/listener.hpp"
#include "daemon/service.hpp"

namespace cuev::daemon {

struct ServerOptions {
  std::uint32_t max_events = 65536;
  std::chrono::nanoseconds idle_exit{};  // zero: never
  DescriptorShares shares = {};
};

// Accepts clients and notices their deaths, on one thread that never calls CUDA.
class Server {
 public:
  // From here on, SIGTERM and SIGINT stop the server instead of the process.
  Server(ServerOptions options, DriverFiles& files);
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server();

  // Serves until a signal comes, or it has been idle for long enough.
  void run(Listener& listener);

  // Tells the clients, and releases the GPUs. Returns false if a driver call is stuck.
  bool shut_down();

 private:
  struct Peer {
    std::shared_ptr<Connection> connection;
    ucred who{};
    bool greeted = false;
    bool locked = false;  // it has taken its process lock, which from then on alone says if it lives
  };

  void listen_on(support::UniqueFd socket);
  void accept();
  void turn_away_for_want_of_descriptors();
  void check_socket();
  void admit(Connection::Socket socket);
  void on_request(ClientId client, const proto::Request& request);
  void check_stranger(const Peer& peer, const proto::Request& request) const;
  void greet(ClientId client, Peer& peer, const proto::Request& request);
  void on_hang_up(ClientId client);
  void remove_if_dead(ClientId client);
  void sweep();
  void tick();

  ServerOptions options_;
  Listener* listener_ = nullptr;  // while it runs
  boost::asio::io_context io_{1};
  boost::asio::signal_set signals_;
  boost::asio::local::stream_protocol::acceptor acceptor_;
  boost::asio::steady_timer ticker_;
  TableOwner table_;
  Service service_;
  std::map<ClientId, Peer> peers_;
  ClientId last_client_ = 0;
  ClientId last_swept_ = 0;
  bool accept_paused_ = false;
  bool displaced_ = false;
  support::UniqueFd spare_fd_;
  Clock::time_point socket_checked_ = Clock::now();
  Clock::time_point last_busy_ = Clock::now();
};

}  // namespace cuev::daemon
