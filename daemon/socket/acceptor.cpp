#include "daemon/socket/acceptor.hpp"

#include <fcntl.h>

#include "daemon/base/log.hpp"

namespace cuev::daemon {

// The reason fits in a new socket's buffer.
void reject_connection(int socket, const std::exception& reason) {
  proto::send_some(socket, proto::encode(proto::failure(0, reason)));
}

void Acceptor::assign(support::UniqueFd socket) {
  acceptor_.close();
  acceptor_.assign(boost::asio::local::stream_protocol(), socket.release());
  acceptor_.native_non_blocking(true);
  paused_ = true;
}

void Acceptor::resume() {
  if (std::exchange(paused_, false)) accept();
}

void Acceptor::accept() {
  if (!spare_fd_) spare_fd_.reset(::open("/", O_PATH | O_CLOEXEC));
  acceptor_.async_accept([this](const boost::system::error_code& error, Connection::Socket socket) {
    if (!acceptor_.is_open() || error == boost::asio::error::operation_aborted) return;
    if (error) {
      // Out of descriptors, most likely.
      log::debug("cannot accept a client: {}", error.message());
      reject_backlog();
      paused_ = true;
      return;
    }
    on_connection_(std::move(socket));
    accept();
  });
}

// Or they would hear nothing until their timeouts.
void Acceptor::reject_backlog() {
  spare_fd_.reset();
  for (int rejected = 0; rejected < SOMAXCONN; ++rejected) {
    const support::UniqueFd socket(::accept4(fd(), nullptr, nullptr, SOCK_CLOEXEC));
    if (!socket) break;
    reject_connection(
        socket.get(),
        LimitExceeded("the daemon is out of descriptors; close some buffers, or raise its `ulimit -n`"));
  }
}

}  // namespace cuev::daemon
