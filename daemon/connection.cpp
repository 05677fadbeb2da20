#include "daemon/connection.hpp"

#include <boost/asio/post.hpp>
#include <cuev/errors.hpp>

#include "daemon/log.hpp"

namespace cuev::daemon {

using boost::system::error_code;

Connection::Connection(Socket socket, std::function<void(const proto::Request&)> on_request,
                       std::function<void()> on_end)
    : socket_(std::move(socket)), on_request_(std::move(on_request)), on_end_(std::move(on_end)) {}

void Connection::read() {
  socket_.async_read_some(boost::asio::buffer(chunk_),
                          [this, self = shared_from_this()](const error_code& error, std::size_t bytes) {
                            if (!socket_.is_open()) return;
                            if (error) return end();
                            lines_.append({chunk_.data(), bytes});
                            handle_lines();
                          });
}

void Connection::handle_lines() {
  try {
    while (socket_.is_open()) {
      const auto line = lines_.take_line();
      if (!line) break;
      on_request_(proto::decode_request(*line));
    }
  } catch (const Error& error) {
    log::warn("hanging up on a client: ", error.what());
    send({proto::failure(0, error)});
    return end();
  }
  reading_paused_ = !outbox_.empty();
  if (!reading_paused_ && socket_.is_open()) read();
}

void Connection::send(Answer answer) {
  if (!socket_.is_open()) return;
  answer.reply.has_fd = answer.fd != nullptr;
  outbox_.push_back({proto::encode(answer.reply), std::move(answer.fd), answer.reply.id, answer.used_token});
  if (outbox_.size() == 1) flush();
}

void Connection::flush() {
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
      socket_.async_wait(Socket::wait_write, [this, self = shared_from_this()](const error_code& /*error*/) {
        if (socket_.is_open()) flush();
      });
      return;
    }
  }
  if (std::exchange(reading_paused_, false)) read();
}

// The kernel's count is the user's, so this client may not be the one at fault, and keeps its connection.
void Connection::refuse_descriptor(Outgoing& reply) {
  const proto::Request undo{.op = proto::Op::close, .token = reply.token, .hold = reply.id, .cancel = true};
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
  error_code ignored;
  socket_.close(ignored);  // NOLINT(bugprone-unused-return-value)
  outbox_.clear();
}

void Connection::end() {
  close();
  on_end_();
}

}  // namespace cuev::daemon
