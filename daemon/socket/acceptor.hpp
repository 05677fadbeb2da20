#pragma once

#include "daemon/socket/connection.hpp"

namespace cuev::daemon {

// Accepts connections on the listening socket, and tells those that it has no descriptor for why not.
class Acceptor {
 public:
  Acceptor(boost::asio::io_context& io, std::function<void(Connection::Socket)> on_connection)
      : acceptor_(io), on_connection_(std::move(on_connection)) {}

  // Replaces any earlier socket. Nothing is accepted before `resume`.
  void assign(support::UniqueFd socket);

  // It pauses after a failure, since trying again at once would spin.
  void resume();
  void close() { acceptor_.close(); }

  [[nodiscard]] bool is_open() const { return acceptor_.is_open(); }
  [[nodiscard]] int fd() { return acceptor_.native_handle(); }

 private:
  void accept();
  void reject_backlog();

  boost::asio::local::stream_protocol::acceptor acceptor_;
  std::function<void(Connection::Socket)> on_connection_;
  support::UniqueFd spare_fd_;
  bool paused_ = false;
};

// Tells a new connection why it is about to be closed.
void reject_connection(int socket, const std::exception& reason);

}  // namespace cuev::daemon
