#include "client/connection/request_socket.hpp"

#include <poll.h>

#include <cuev/errors.hpp>

#include "client/wait/interrupts.hpp"
#include "support/standard_fds.hpp"

namespace cuev::detail {
namespace {

// Bounds how long a reader overlooks output that another thread could not send.
constexpr std::chrono::milliseconds kLongestPoll{100};

void require_usable(const Response& response, const proto::Request& request) {
  const proto::Reply& reply = response.reply;
  proto::check_version(reply.needs, "daemon", "client");
  if (request.op == proto::Op::open && reply.kind == proto::Kind::unknown) {
    throw InvalidArgument("it is of a kind that cuev " CUEV_VERSION
                          " does not know; upgrade this program's cuev");
  }
  if (reply.has_fd && !response.fd) {
    throw LimitExceeded("this process is out of descriptors; close some, or raise `ulimit -n`");
  }
}

}  // namespace

bool RequestSocket::has_hung_up() const {
  pollfd wanted{fd(), POLLRDHUP, 0};
  return ::poll(&wanted, 1, 0) > 0;
}

std::optional<Response> RequestSocket::call(proto::Request request, support::Deadline deadline,
                                            const Ticker& ticker, support::UniqueFd attached) {
  std::unique_lock lock(mutex_);
  request.id = ++last_id_;
  request.has_fd = static_cast<bool>(attached);
  const auto& awaited = awaited_[request.id];
  send_locked(request, std::move(attached));
  const proto::Request cancel{
      .op = proto::Op::close, .token = request.token, .hold = request.id, .cancel = true};
  try {
    await_locked(lock, awaited, deadline, ticker);
  } catch (...) {
    if (!lock) lock.lock();
    awaited_.erase(request.id);
    send_locked(cancel);
    throw;
  }

  auto response = std::move(awaited_.extract(request.id).mapped());
  if (!response && ended_) throw DaemonLost("the daemon has gone; open the object again through a new one");
  if (response) proto::throw_if_failed(response->reply);
  try {
    if (response) require_usable(*response, request);
  } catch (const Error&) {
    send_locked(cancel);
    throw;
  }
  if (!response) send_locked(cancel);
  return response;
}

void RequestSocket::await_locked(std::unique_lock<std::mutex>& lock, const std::optional<Response>& awaited,
                                 support::Deadline deadline, const Ticker& ticker) {
  const auto start = support::Clock::now();
  while (!awaited && !ended_ && !deadline.passed()) {
    if (reading_) {
      changed_.wait_for(lock, deadline.left(kLongestPoll));
    } else {
      read_locked(lock, deadline);
    }
    if (awaited) continue;
    lock.unlock();  // the check may make requests of its own
    if (ticker) ticker(support::Clock::now() - start);
    Interrupts::check();
    lock.lock();
  }
  // A process that was stopped past its deadline may have had its answer long ago.
  if (!awaited && !ended_ && !reading_) read_locked(lock, deadline);
}

void RequestSocket::post(const proto::Request& request) {
  const std::lock_guard lock(mutex_);
  send_locked(request);
}

bool RequestSocket::flush() {
  const std::lock_guard lock(mutex_);
  return flush_locked();
}

// A request with a descriptor goes by itself, which is how the daemon pairs the two.
void RequestSocket::send_locked(const proto::Request& request, support::UniqueFd attached) {
  if (outbox_.empty() || attached || outbox_.back().fd) outbox_.push_back({{}, std::move(attached)});
  outbox_.back().bytes += proto::encode(request);
  flush_locked();
}

bool RequestSocket::flush_locked() {
  while (!outbox_.empty()) {
    Outgoing& next = outbox_.front();
    const auto sent = proto::send_some(fd(), next.bytes, next.fd.get());
    if (sent == 0) return true;
    // If the kernel refuses the descriptor, the daemon says that it is missing. If the daemon has gone,
    // reading finds that out, after any last reply.
    next.bytes.erase(0, sent.value_or(next.fd ? 0 : next.bytes.size()));
    next.fd.reset();
    if (next.bytes.empty()) outbox_.pop_front();
  }
  return false;
}

void RequestSocket::read_locked(std::unique_lock<std::mutex>& lock, support::Deadline deadline) {
  pollfd wanted{fd(), static_cast<short>(flush_locked() ? POLLIN | POLLOUT : POLLIN), 0};
  reading_ = true;
  lock.unlock();
  ::poll(&wanted, 1, deadline.poll_timeout(kLongestPoll));
  lock.lock();
  reading_ = false;
  changed_.notify_all();

  const support::StandardFdsFilled filled;
  ended_ = !proto::receive_some(fd(), lines_, fds_);
  try {
    while (const auto line = lines_.take_line()) deliver_locked(proto::decode_reply(*line));
  } catch (const Error&) {
    ended_ = true;  // whatever listens there is not a daemon
    ::shutdown(fd(), SHUT_RDWR);
  }
}

void RequestSocket::deliver_locked(proto::Reply reply) {
  Response response{std::move(reply), {}};
  if (response.reply.has_fd && !fds_.empty()) {
    response.fd = std::move(fds_.front());
    fds_.pop_front();
  }
  if (response.reply.id == 0 && !response.reply.error.empty()) {
    // The daemon's reason for hanging up.
    for (auto& [id, awaited] : awaited_) {
      if (!awaited) awaited = Response{response.reply, {}};
    }
  } else if (const auto awaited = awaited_.find(response.reply.id); awaited != awaited_.end()) {
    awaited->second = std::move(response);
  }
}

}  // namespace cuev::detail
