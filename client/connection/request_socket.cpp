#include "client/connection/request_socket.hpp"

#include <poll.h>

#include <cuev/errors.hpp>

#include "client/wait/interrupts.hpp"
#include "support/standard_fds.hpp"

namespace cuev::detail {
namespace {

// Bounds how long a reader overlooks output that another thread could not send.
constexpr std::chrono::milliseconds kLongestPoll{100};

void require_usable(const RawResponse& response, const proto::Request& request) {
  const proto::ReceivedReply& reply = response.reply;
  proto::check_version(reply.needs(), "daemon", "client");
  const bool opens = request.get_if<proto::OpenByName>() != nullptr ||
                     request.get_if<proto::OpenById>() != nullptr ||
                     request.get_if<proto::JoinAsProducer>() != nullptr;
  if (opens && reply.as<proto::ObjectInfo>().kind == proto::Kind::unknown) {
    throw InvalidArgument("it is of a kind that cuev " CUEV_VERSION
                          " does not know; upgrade this program's cuev");
  }
  if (reply.has_fd() && !response.fd) {
    throw LimitExceeded("this process is out of descriptors; close some, or raise `ulimit -n`");
  }
}

}  // namespace

bool RequestSocket::has_hung_up() const {
  pollfd wanted{fd(), POLLRDHUP, 0};
  return ::poll(&wanted, 1, 0) > 0;
}

std::optional<RawResponse> RequestSocket::call(proto::Operation operation, support::Deadline deadline,
                                               const Ticker& ticker, support::UniqueFd attached) {
  std::unique_lock lock(mutex_);
  const proto::Request request{
      .id = ++last_id_, .operation = std::move(operation), .has_fd = static_cast<bool>(attached)};
  const auto& awaited = awaited_[request.id];
  send_locked(request, std::move(attached));
  const auto* by_id = request.get_if<proto::OpenById>();
  const proto::Request cancel{.operation = proto::Cancel{request.id, by_id != nullptr ? by_id->token : 0}};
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
  if (response) response->reply.throw_if_failed();
  try {
    if (response) require_usable(*response, request);
  } catch (const Error&) {
    send_locked(cancel);
    throw;
  }
  if (!response) send_locked(cancel);
  return response;
}

void RequestSocket::await_locked(std::unique_lock<std::mutex>& lock,
                                 const std::optional<RawResponse>& awaited, support::Deadline deadline,
                                 const Ticker& ticker) {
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

void RequestSocket::post(proto::Operation operation) {
  const std::lock_guard lock(mutex_);
  send_locked({.operation = std::move(operation)});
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
    while (const auto line = lines_.take_line()) deliver_locked(proto::ReceivedReply(*line));
  } catch (const Error&) {
    ended_ = true;  // whatever listens there is not a daemon
    ::shutdown(fd(), SHUT_RDWR);
  }
}

void RequestSocket::deliver_locked(proto::ReceivedReply reply) {
  RawResponse response{std::move(reply)};
  if (response.reply.has_fd() && !fds_.empty()) {
    response.fd = std::move(fds_.front());
    fds_.pop_front();
  }
  if (response.reply.id() == 0 && response.reply.failed()) {
    // The daemon's reason for hanging up.
    for (auto& [id, awaited] : awaited_) {
      if (!awaited) awaited = RawResponse{response.reply};
    }
  } else if (const auto awaited = awaited_.find(response.reply.id()); awaited != awaited_.end()) {
    awaited->second = std::move(response);
  }
}

}  // namespace cuev::detail
