#pragma once

#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>

#include "daemon/base/descriptor_limits.hpp"
#include "daemon/server/replicator.hpp"
#include "daemon/socket/listener.hpp"
#include "daemon/standby/standby.hpp"

namespace cuev::daemon {

struct PeerRecord;

struct ServerOptions {
  std::uint32_t max_events = 65536;
  std::chrono::nanoseconds idle_exit{};  // zero: never
  DescriptorLimits limits = {};
  bool started_by_client = false;  // so it will be ended with that client's domain, and wants standbys
  bool stores_kept = false;        // that domain is a step, so kept objects go into a job store
};

// Accepts clients and notices their deaths, on one thread that never calls CUDA.
class Server {
 public:
  // From here on, SIGTERM and SIGINT stop the server instead of the process.
  Server(ServerOptions options, DriverFiles& files);
  // Carries on from another. Null if that one stopped on purpose.
  static std::unique_ptr<Server> take_over(ServerOptions options, DriverFiles& files,
                                           InheritedFds& inherited);
  // The same from a job store, whose clients have all gone.
  static std::unique_ptr<Server> resume(ServerOptions options, DriverFiles& files, InheritedFds& stored);
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server();

  // Kept objects that an earlier daemon had, and this one cannot have.
  void note_lost(const std::vector<std::string>& names);

  // Serves until a signal comes, or it has been idle for long enough. A signal may be the end of this domain
  // alone, so after one, any standby takes over, and a job store stays.
  void run(Listener& listener);

  // Tells the clients, and releases the GPUs. Returns false if a driver call is stuck.
  bool shut_down();

 private:
  Server(ServerOptions options, DriverFiles& files, TableAllocator table);
  static std::unique_ptr<Server> inherit(ServerOptions options, DriverFiles& files, InheritedFds& inherited,
                                         bool has_clients);
  void restore_peers(const nlohmann::json& saved, InheritedFds& inherited);
  void restore_peer(ClientId client, const PeerRecord& record, support::UniqueFd socket);

  void start_store(const std::string& socket);
  void listen_on(support::UniqueFd socket);
  void check_socket();
  void admit(Connection::Socket socket);
  Peer& add_peer(ClientId client, Connection::Socket socket);
  void remove_peer(ClientId client);
  void on_request(ClientId client, const proto::Request& request);
  [[nodiscard]] bool wants_standby_in(const std::string& domain);
  void add_standby(ClientId client, std::uint64_t request, const proto::StandBy& standby);
  Connection::Socket release_peer(ClientId client);
  void check_user_and_version(const Peer& peer, const proto::Request& request) const;
  void greet(ClientId client, Peer& peer, const proto::Request& request);
  void on_hang_up(ClientId client);
  void remove_if_dead(ClientId client);
  void remove_dead_clients();
  void tick();
  [[nodiscard]] bool has_idled_enough(Clock::time_point now);

  ServerOptions options_;
  Listener* listener_ = nullptr;  // while it runs
  boost::asio::io_context io_{1};
  boost::asio::signal_set signals_;
  Acceptor acceptor_;
  boost::asio::steady_timer ticker_;
  TableAllocator table_;
  RequestHandler handler_;
  Peers peers_;
  Replicator replicator_;
  std::string domain_;
  ClientId last_checked_ = 0;  // for its death
  bool displaced_ = false;
  Clock::time_point socket_checked_ = Clock::now();
  Clock::time_point last_busy_ = Clock::now();
  Clock::time_point last_had_client_ = Clock::now();
  bool has_had_standby_ = false;
  bool was_signalled_ = false;
  bool hands_over_ = false;
};

}  // namespace cuev::daemon
