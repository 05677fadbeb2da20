#include "proto/wire.hpp"

#include <array>
#include <cstring>

#include "support/format.hpp"
#include "support/system_error.hpp"

namespace cuev::proto {
namespace {

struct alignas(cmsghdr) ControlSpace {
  std::array<char, CMSG_SPACE(sizeof(int))> bytes{};
};

bool should_retry_later() { return errno == EAGAIN || errno == EINTR; }

}  // namespace

std::optional<std::string> LineBuffer::take_line() {
  const std::size_t end = bytes_.find('\n');
  if (std::min(end, bytes_.size()) > kMaxMessageBytes) {
    throw LimitExceeded(support::format("a control message is longer than {} bytes", kMaxMessageBytes));
  }
  if (end == std::string::npos) return std::nullopt;
  std::string line = bytes_.substr(0, end);
  bytes_.erase(0, end + 1);
  return line;
}

std::optional<std::size_t> send_some(int socket, std::string_view bytes, int fd) {
  iovec data{const_cast<char*>(bytes.data()), bytes.size()};
  msghdr message{};
  message.msg_iov = &data;
  message.msg_iovlen = 1;
  ControlSpace control;
  if (fd >= 0) {
    message.msg_control = control.bytes.data();
    message.msg_controllen = control.bytes.size();
    auto* header = reinterpret_cast<cmsghdr*>(control.bytes.data());
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    header->cmsg_len = CMSG_LEN(sizeof fd);
    std::memcpy(CMSG_DATA(header), &fd, sizeof fd);
  }
  const ssize_t sent = ::sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
  if (sent >= 0) return static_cast<std::size_t>(sent);
  if (should_retry_later()) return 0;
  return std::nullopt;
}

std::optional<Received> receive(int socket, std::span<char> room, int flags) {
  iovec data{room.data(), room.size()};
  ControlSpace control;
  msghdr message{};
  message.msg_iov = &data;
  message.msg_iovlen = 1;
  message.msg_control = control.bytes.data();
  message.msg_controllen = control.bytes.size();
  const ssize_t bytes = ::recvmsg(socket, &message, flags | MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  if (bytes < 0 && should_retry_later()) return Received{};
  if (bytes <= 0) return std::nullopt;

  Received received{{room.data(), static_cast<std::size_t>(bytes)}};
  const cmsghdr* header = CMSG_FIRSTHDR(&message);
  if (header != nullptr && header->cmsg_type == SCM_RIGHTS && header->cmsg_len >= CMSG_LEN(sizeof(int))) {
    int fd = -1;
    std::memcpy(&fd, CMSG_DATA(header), sizeof fd);
    received.fd.emplace(fd);
  } else if ((message.msg_flags & MSG_CTRUNC) != 0) {
    received.fd.emplace();
  }
  return received;
}

bool receive_some(int socket, LineBuffer& lines, std::deque<support::UniqueFd>& fds) {
  std::array<char, 4096> room{};
  auto received = receive(socket, room, 0);
  if (!received) return false;
  if (received->fd) fds.push_back(std::move(*received->fd));
  lines.append(received->bytes);
  return true;
}

ucred peer_of(int socket) {
  ucred peer{};
  socklen_t length = sizeof peer;
  if (::getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &length) != 0) {
    support::throw_errno("identify the other end of the socket");
  }
  return peer;
}

}  // namespace cuev::proto
