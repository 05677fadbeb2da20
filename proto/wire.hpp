// Lines and descriptors over a Unix stream socket. Nothing here blocks.
#pragma once

#include <sys/socket.h>

#include <cstddef>
#include <deque>
#include <optional>
#include <string>
#include <string_view>

#include "support/unique_fd.hpp"

namespace cuev::proto {

inline constexpr std::size_t kMaxMessageBytes = std::size_t{64} * 1024;

class LineBuffer {
 public:
  void append(std::string_view bytes) { bytes_ += bytes; }

  // The next whole line, without its newline. Throws `LimitExceeded` for one that is too long.
  std::optional<std::string> take_line();

 private:
  std::string bytes_;
};

// How many bytes went, with `fd` (unless negative) attached to the first. None if the peer has gone, or
// with `errno` at ETOOMANYREFS if the user has too many descriptors unread in sockets.
std::optional<std::size_t> send_some(int socket, std::string_view bytes, int fd = -1);

// Reads what has arrived, and returns false if the peer has gone. A descriptor that this process had no room
// for arrives as an invalid one, which keeps the rest in step with their messages.
bool receive_some(int socket, LineBuffer& lines, std::deque<support::UniqueFd>& fds);

// Who is at the other end, by the kernel's word.
ucred peer_of(int socket);

}  // namespace cuev::proto
