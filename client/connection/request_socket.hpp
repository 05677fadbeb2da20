#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>

#include "proto/messages.hpp"
#include "proto/wire.hpp"
#include "support/deadline.hpp"

namespace cuev::detail {

// An answer, with the id of its request and the descriptor that came with it.
template <class Answer>
struct Response : Answer {
  std::uint64_t id = 0;
  support::UniqueFd fd = {};
};

// The same, before it is read as one kind of answer.
struct RawResponse {
  proto::ReceivedReply reply;
  support::UniqueFd fd = {};

  template <class Answer>
  Response<Answer> as() && {
    return {reply.as<Answer>(), reply.id(), std::move(fd)};
  }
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
  std::optional<RawResponse> call(proto::Operation operation, support::Deadline deadline,
                                  const Ticker& ticker = {}, support::UniqueFd attached = {});

  // Sends a message that has no reply, without blocking.
  void post(proto::Operation operation);

  // Sends what `post` could not. Returns whether some is still left.
  bool flush();

 private:
  struct Outgoing {
    std::string bytes;
    support::UniqueFd fd;
  };

  void await_locked(std::unique_lock<std::mutex>& lock, const std::optional<RawResponse>& awaited,
                    support::Deadline deadline, const Ticker& ticker);
  void send_locked(const proto::Request& request, support::UniqueFd attached = {});
  bool flush_locked();
  void read_locked(std::unique_lock<std::mutex>& lock, support::Deadline deadline);
  void deliver_locked(proto::ReceivedReply reply);

  support::UniqueFd socket_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::uint64_t last_id_ = 0;
  std::deque<Outgoing> outbox_;
  proto::LineBuffer lines_;
  std::deque<support::UniqueFd> fds_;
  std::map<std::uint64_t, std::optional<RawResponse>> awaited_;
  bool reading_ = false;
  bool ended_ = false;
};

}  // namespace cuev::detail
