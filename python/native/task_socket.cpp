#include "python/native/task_socket.hpp"

#include <sys/socket.h>

#include <array>
#include <utility>

#include "support/system_error.hpp"

namespace cuev::python {

void TaskSocket::send(std::int64_t number, std::string_view payload) {
  if (fd_ < 0) return;
  const std::array header{number, static_cast<std::int64_t>(payload.size())};
  unsent_.reserve(unsent_.size() + sizeof header + payload.size());  // so that no failure parts the two
  unsent_.append(reinterpret_cast<const char*>(header.data()), sizeof header).append(payload);
  flush();
}

std::size_t TaskSocket::flush() {
  if (unsent_.empty()) return 0;
  const ssize_t count =
      ::send(fd_, unsent_.data() + sent_, unsent_.size() - sent_, MSG_DONTWAIT | MSG_NOSIGNAL);
  if (count >= 0) {
    sent_ += static_cast<std::size_t>(count);
  } else if (errno == EPIPE || errno == ECONNRESET) {
    sent_ = unsent_.size();  // it has died, which is noticed elsewhere
  } else if (errno != EAGAIN && errno != EINTR) {
    support::throw_errno("send a task to a DataLoader worker");
  }
  if (2 * sent_ >= unsent_.size()) unsent_.erase(0, std::exchange(sent_, 0));
  return unsent_.size() - sent_;
}

void TaskSocket::close() { *this = TaskSocket(-1); }

}  // namespace cuev::python
