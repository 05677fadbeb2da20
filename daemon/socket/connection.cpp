#include "daemon/socket/connection.hpp"

#include <boost/asio/post.hpp>
#include <cuev/errors.hpp>

#include "daemon/base/log.hpp"

namespace cuev::daemon {

using boost::system::error_code;

Connection::Connection(Socket socket, std::function<void(const proto::Request&)> on_request,
                       std::function<void()> on_end)
    : socket_(std::move(socket)), on_request_(std::move(on_request)), on_end_(std::move(on_end)) {}

Connection::Socket socket_from(boost::asio::io_context& io, support::UniqueFd fd) {
  if (!fd) return Connection::Socket(io);
  return {io, boost::asio::local::stream_protocol(), fd.release()};
}

void Connection::read() {
  socket_.async_wait(Socket::wait_read, [this, self = shared_from_this()](const error_code& error) {
    if (!socket_.is_open()) return;
    if (error || !peek()) return end();
    handle_lines();
  });
}

// Leaves the start of a line in the socket, unless there is nothing else.
bool Connection::peek() {
  auto received = proto::receive(fd(), chunk_, MSG_PEEK);
  if (!received) return false;
  const std::size_t whole_lines = received->bytes.rfind('\n') + 1;
  peeked_ = whole_lines != 0 ? whole_lines : received->bytes.size();
  if (received->fd && peeked_ == received->bytes.size()) attached_ = std::move(*received->fd);
  lines_.append(received->bytes.substr(0, peeked_));
  return true;
}

void Connection::discard_peeked() {
  if (peeked_ != 0) ::recv(fd(), chunk_.data(), std::exchange(peeked_, 0), MSG_DONTWAIT);
  if (lines_.empty()) attached_.reset();
}

// A request is sent alone with its descriptor, so it is the last of those that were read with that.
support::UniqueFd Connection::take_fd() {
  return lines_.empty() ? std::move(attached_) : support::UniqueFd();
}

void Connection::handle_lines() {
  try {
    while (socket_.is_open()) {
      const auto line = lines_.take_line();
      if (!line) break;
      on_request_(proto::decode_request(*line));
    }
  } catch (const Error& error) {
    log::warn("hanging up on a client: {}", error.what());
    send({proto::failure(0, error)});
    return end();
  }
  discard_peeked();
  reading_paused_ = !outbox_.empty();
  if (!reading_paused_ && socket_.is_open()) read();
}

void Connection::send(Response response) {
  queue(std::move(response));
  flush();
}

std::vector<std::string> Connection::unsent() const {
  std::vector<std::string> lines;
  lines.reserve(outbox_.size());
  for (const Outgoing& reply : outbox_) lines.push_back(reply.bytes);
  return lines;
}

void Connection::queue(Response response) {
  if (!socket_.is_open()) return;
  response.reply.has_fd = response.fd != nullptr;
  outbox_.push_back(
      {proto::encode(response.reply), std::move(response.fd), response.reply.id, response.used_token});
}

void Connection::queue_line(const std::string& line, std::uint64_t id, SharedFd fd) {
  if (socket_.is_open()) outbox_.push_back({line, std::move(fd), id});
}

void Connection::flush() {
  if (awaits_room_ || !socket_.is_open()) return;
  while (!outbox_.empty()) {
    Outgoing& next = outbox_.front();
    const auto sent = proto::send_some(socket_.native_handle(), next.bytes, next.fd ? next.fd->get() : -1);
    if (!sent && errno == ETOOMANYREFS) {
      refuse_descriptor(next);
    } else if (!sent) {
      // Reading finds the end. Ending here would run `on_end_` in the middle of some other request.
      ::shutdown(socket_.native_handle(), SHUT_RDWR);
      outbox_.clear();
    } else if (*sent == next.bytes.size()) {
      outbox_.pop_front();
    } else if (*sent > 0) {
      next = {next.bytes.substr(*sent), nullptr};
    } else {
      awaits_room_ = true;
      socket_.async_wait(Socket::wait_write, [this, self = shared_from_this()](const error_code& /*error*/) {
        awaits_room_ = false;
        flush();
      });
      return;
    }
  }
  if (std::exchange(reading_paused_, false)) read();
}

// The kernel's count is the user's, so this client may not be the one at fault, and keeps its connection.
void Connection::refuse_descriptor(Outgoing& reply) {
  const proto::Request undo{.operation = proto::Cancel{reply.id, reply.token}};
  boost::asio::post(socket_.get_executor(), [this, self = shared_from_this(), undo] {
    try {
      if (socket_.is_open()) on_request_(undo);
    } catch (const Error&) {
      return;  // it came before any hello, and so has nothing to undo
    }
  });
  const LimitExceeded error(
      "too many descriptors lie unread in this user's sockets; resume or end the processes that are stopped");
  reply = {proto::encode(proto::failure(reply.id, error)), nullptr};
}

void Connection::close() {
  if (Socket socket = release(); socket.is_open()) ::shutdown(socket.native_handle(), SHUT_RDWR);
}

Connection::Socket Connection::release() {
  discard_peeked();
  outbox_.clear();
  attached_.reset();
  return std::move(socket_);
}

void Connection::end() {
  close();
  on_end_();
}

}  // namespace cuev::daemon
