#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>

#include "proto/messages.hpp"
#include "proto/wire.hpp"
#include "support/deadline.hpp"

namespace cuev::detail {

struct Response {
  proto::Reply reply;
  support::UniqueFd fd;
};

// Requests and replies on the daemon's socket. Whichever caller is waiting reads for all of them, so a
// request needs no other thread, and a callback on the background thread can make one.
class RequestSocket {
 public:
  // Told now and then how long a call has waited.
  using Ticker = std::function<void(std::chrono::nanoseconds)>;

  explicit RequestSocket(support::UniqueFd socket) : socket_(std::move(socket)) {}

  [[nodiscard]] int fd() const { return socket_.get(); }

  [[nodiscard]] bool has_hung_up() const;

  // Throws the daemon's error, or `DaemonLost`. At the deadline it cancels the request and returns none.
  std::optional<Response> call(proto::Request request, support::Deadline deadline, const Ticker& ticker = {},
                               support::UniqueFd attached = {});

  // Sends a message that has no reply, without blocking.
  void post(const proto::Request& request);

  // Sends what `post` could not. Returns whether some is still left.
  bool flush();

 private:
  struct Outgoing {
    std::string bytes;
    support::UniqueFd fd;
  };

  void await_locked(std::unique_lock<std::mutex>& lock, const std::optional<Response>& awaited,
                    support::Deadline deadline, const Ticker& ticker);
  void send_locked(const proto::Request& request, support::UniqueFd attached = {});
  bool flush_locked();
  void read_locked(std::unique_lock<std::mutex>& lock, support::Deadline deadline);
  void deliver_locked(proto::Reply reply);

  support::UniqueFd socket_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::uint64_t last_id_ = 0;
  std::deque<Outgoing> outbox_;
  proto::LineBuffer lines_;
  std::deque<support::UniqueFd> fds_;
  std::map<std::uint64_t, std::optional<Response>> awaited_;
  bool reading_ = false;
  bool ended_ = false;
};

}  // namespace cuev::detail
