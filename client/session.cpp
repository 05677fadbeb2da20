#include "client/session.hpp"

#include <fmt/format.h>
#include <cerrno>

#include "client/thread.hpp"
#include "proto/domain.hpp"
#include "proto/liveness.hpp"
#include "support/text.hpp"

namespace cuev::detail {
namespace {

[[noreturn]] void throw_no_answer(const std::string& path, const std::string& gpu = {}) {
  throw TimeoutError(fmt::format(
      "the daemon at {} did not answer in time; check that it is not stopped, {}or allow longer",
      support::quote(path),
      gpu.empty() ? "" : fmt::format("and with nvidia-smi that the driver is not stuck on {}, ", gpu)));
}

}  // namespace

std::shared_ptr<Session> Session::greet(const std::string& path, support::UniqueFd socket,
                                        support::Deadline deadline) {
  auto link = std::make_unique<Link>(std::move(socket));
  auto hello = link->call(
      {.op = proto::Op::hello, .program = Process::program_name(), .domain = proto::own_domain()}, deadline);
  if (!hello) throw_no_answer(path);
  if (!hello->fd)
    throw InvalidArgument(
        fmt::format("what listens on {} is not cuevd; choose another socket", support::quote(path)));
  const bool wants_standby = hello->reply.wants_standby;
  auto session = std::make_shared<Session>(path, std::move(link), std::move(*hello));
  if (wants_standby) start_standby(path, deadline);
  return session;
}

Session::Session(std::string path, std::unique_ptr<Link> link, Response hello)
    : path_(std::move(path)),
      link_(std::move(link)),
      table_id_(hello.reply.table),
      client_id_(hello.reply.client),
      table_fd_(hello.fd.get()),
      table_files_(Process::get().keep_table_file(table_id_, std::move(hello.fd))),
      table_(table_fd_,
             {hello.reply.events, hello.reply.holders, hello.reply.clients, hello.reply.has_gates}),
      views_(table_fd_, table_.layout()),
      watcher_(*this),
      sentry_(*this),
      poller_(*this) {
  proto::take_process_lock(table_fd_, client_id_);
}

bool Session::daemon_has_ended() const {
  return table_.header().stopped == table_id_ || !proto::daemon_is_alive(table_fd_);
}

std::optional<Response> Session::try_call(const proto::Request& request, support::Deadline deadline,
                                          const Link::Ticker& ticker, support::UniqueFd attached) {
  try {
    auto response = link_->call(request, deadline, ticker, std::move(attached));
    if (!response) watcher_.wake();  // the cancel may be waiting for room in the socket
    return response;
  } catch (const DaemonLost&) {
    mark_lost();
    throw;
  } catch (...) {
    if (link_->flush()) watcher_.wake();  // the same, after an interrupt
    throw;
  }
}

Response Session::call(const proto::Request& request, Timeout timeout, support::UniqueFd attached) {
  auto response = try_call(request, support::Deadline(timeout.duration()), {}, std::move(attached));
  if (!response) throw_no_answer(path_, request.gpu);
  return std::move(*response);
}

void Session::send_close(std::uint64_t hold, bool linger) {
  post({.op = proto::Op::close, .hold = hold, .linger = linger});
}

void Session::post(const proto::Request& request) {
  link_->post(request);
  if (link_->flush()) watcher_.wake();
}

void Session::after_streams(std::function<void(Drained)> then) {
  views_.drain([self = shared_from_this(), then = std::move(then)](Drained drained) { then(drained); });
}

void Session::start_watching() {
  start_background_thread("cuev", [self = shared_from_this()] {
    self->watcher_.run();
    Process::get().forget(*self);
  });
}

void Session::prepare_for_exit(support::Deadline deadline) {
  watcher_.prepare_for_exit(deadline);
  sentry_.stop(support::Deadline(std::chrono::seconds(1)));
}

void Session::close_inherited_descriptors() const {
  ::close(link_->fd());
  ::close(watcher_.wake_fd());
}

}  // namespace cuev::detail
