#pragma once

#include <boost/asio/local/stream_protocol.hpp>
#include <deque>
#include <functional>
#include <memory>

#include "daemon/registry.hpp"
#include "proto/wire.hpp"

namespace cuev::daemon {

// One client's socket. While replies are waiting to go out it reads nothing, so a client that does not read
// holds up only itself.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  using Socket = boost::asio::local::stream_protocol::socket;

  Connection(Socket socket, std::function<void(const proto::Request&)> on_request,
             std::function<void()> on_end);

  void start() { read(); }
  void send(Answer answer);

  // Stops at once. No callback follows.
  void close();

 private:
  struct Outgoing {
    std::string bytes;
    std::shared_ptr<const support::UniqueFd> fd;
    std::uint64_t id = 0;
    std::uint64_t token = 0;
  };

  void read();
  void handle_lines();
  void flush();
  void refuse_descriptor(Outgoing& reply);
  void end();

  Socket socket_;
  std::function<void(const proto::Request&)> on_request_;
  std::function<void()> on_end_;
  std::array<char, 2048> chunk_{};
  proto::LineBuffer lines_;
  std::deque<Outgoing> outbox_;
  bool reading_paused_ = false;
};

}  // namespace cuev::daemon
