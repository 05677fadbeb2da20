#pragma once

#include <boost/asio/io_context.hpp>
#include <boost/asio/local/stream_protocol.hpp>
#include <deque>
#include <functional>
#include <memory>

#include "daemon/base/response.hpp"
#include "proto/wire.hpp"

namespace cuev::daemon {

// One client's socket. While replies are waiting to go out it reads nothing, so a client that does not read
// holds up only itself. A request stays in the socket until it has been handled, where a standby finds it.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  using Socket = boost::asio::local::stream_protocol::socket;

  Connection(Socket socket, std::function<void(const proto::Request&)> on_request,
             std::function<void()> on_end);

  void start() { read(); }

  void send(Response response);

  // The same in two steps.
  void queue(Response response);
  void flush();
  [[nodiscard]] bool has_unsent() const { return !outbox_.empty(); }
  [[nodiscard]] std::vector<std::string> unsent() const;

  // For a reply that another daemon had queued.
  void queue_line(const std::string& line, std::uint64_t id, SharedFd fd);

  // The descriptor of a request that `has_fd`. Invalid if it did not arrive.
  support::UniqueFd take_fd();

  // Negative once it has stopped.
  [[nodiscard]] int fd() { return socket_.native_handle(); }

  // Both stop at once, and no callback follows. `close` ends the connection even if a standby has it too.
  void close();
  Socket release();

 private:
  struct Outgoing {
    std::string bytes;
    SharedFd fd;
    std::uint64_t id = 0;
    std::uint64_t token = 0;
  };

  void read();
  bool peek();
  void discard_peeked();
  void handle_lines();
  void refuse_descriptor(Outgoing& reply);
  void end();

  Socket socket_;
  std::function<void(const proto::Request&)> on_request_;
  std::function<void()> on_end_;
  std::array<char, 2048> chunk_{};
  std::size_t peeked_ = 0;
  proto::LineBuffer lines_;
  support::UniqueFd attached_;
  std::deque<Outgoing> outbox_;
  bool reading_paused_ = false;
  bool awaits_room_ = false;
};

// A closed one if `fd` is invalid.
Connection::Socket socket_from(boost::asio::io_context& io, support::UniqueFd fd);

}  // namespace cuev::daemon
