#include "tools/ctl/daemons.hpp"

#include <fcntl.h>
#include <poll.h>

#include <filesystem>
#include <iostream>

#include "proto/socket_path.hpp"
#include "proto/wire.hpp"
#include "support/deadline.hpp"
#include "support/format.hpp"
#include "support/text.hpp"
#include "tools/ctl/run/job_folder.hpp"

namespace cuev::ctl {
namespace {

using namespace std::chrono_literals;
using support::quote;

constexpr Timeout kDefaultTimeout = 10s;

// Even `--timeout 0` must let the daemon answer.
Timeout answer_timeout(const Options& options) {
  return std::max<std::chrono::nanoseconds>(options.timeout(kDefaultTimeout).duration(), 1s);
}

bool names_a_socket(const Options& options) {
  return !options.socket.empty() || !support::environment("CUEV_SOCKET").empty();
}

[[noreturn]] void throw_no_daemon(const std::string& where) {
  throw DaemonLost(
      support::format("no daemon listens {}; start cuevd or a job that uses cuev, or pass --socket", where));
}

std::vector<std::string> only_socket(const std::string& socket) {
  if (!proto::try_connect(socket)) throw_no_daemon("on " + quote(socket));
  return {socket};
}

// Such as ", pid 12,", or nothing. The connection's peer will not do: that is whoever called `listen`, which
// may be systemd.
std::string pid_clause(const std::string& socket) {
  std::error_code gone;
  const std::filesystem::path real = std::filesystem::canonical(socket, gone);
  if (gone) return {};
  const support::UniqueFd file(::open((real.native() + ".lock").c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct flock lock {};
  lock.l_type = F_WRLCK;
  lock.l_whence = SEEK_SET;
  if (!file || ::fcntl(file.get(), F_GETLK, &lock) != 0 || lock.l_type == F_UNLCK) return {};
  return lock.l_pid > 0 ? support::format(", pid {},", lock.l_pid)
                        : "";  // 0 is one outside our PID namespace
}

}  // namespace

support::UniqueFd send_request(const Options& options, const std::string& socket,
                               proto::Operation operation) {
  const support::UniqueFd connection = proto::try_connect(socket);
  if (!connection) throw_no_daemon("on " + quote(socket));
  const proto::Request request{1, std::move(operation)};
  proto::send_some(connection.get(), proto::encode(request));  // it fits in a new socket's buffer

  const support::Deadline deadline(answer_timeout(options).duration());
  proto::LineBuffer lines;
  std::deque<support::UniqueFd> fds;
  for (;;) {
    pollfd wanted{connection.get(), POLLIN, 0};
    ::poll(&wanted, 1, deadline.poll_timeout(1s));
    const bool connected = proto::receive_some(connection.get(), lines, fds);
    if (const auto line = lines.take_line()) {
      const proto::ReceivedReply reply(*line);
      proto::check_version(reply.needs(), "daemon", "client");
      reply.throw_if_failed();
      return fds.empty() ? support::UniqueFd() : std::move(fds.front());
    }
    if (!connected) throw DaemonLost(support::format("the daemon at {} has gone; try again", quote(socket)));
    if (deadline.passed()) {
      throw TimeoutError(support::format(
          "the daemon at {}{} did not answer in time; check that it is not stopped, or raise --timeout",
          quote(socket), pid_clause(socket)));
    }
  }
}

proto::Snapshot snapshot(const Options& options, const std::string& socket) {
  return proto::read_snapshot(send_request(options, socket, proto::TakeSnapshot{}).get());
}

std::vector<std::string> find_sockets(const Options& options) {
  const std::string own = proto::socket_path(options.socket);
  if (names_a_socket(options)) return only_socket(own);
  proto::check_default_folder(own);
  std::vector<std::string> sockets;
  std::error_code no_folder;
  for (const auto& entry : std::filesystem::directory_iterator(proto::default_folder(), no_folder)) {
    std::error_code gone;
    const bool is_of_a_run = JobFolder::has_such_a_name(entry.path()) && entry.is_directory(gone);
    const auto path = is_of_a_run ? JobFolder::socket_in(entry.path()) : entry.path();
    if (is_socket(path, gone) && proto::try_connect(path)) sockets.push_back(path);
  }
  if (sockets.empty()) throw_no_daemon("in " + proto::default_folder());
  std::ranges::sort(sockets, {}, [&](const std::string& socket) { return std::pair(socket != own, socket); });
  return sockets;
}

std::vector<DaemonSnapshot> snapshot_all(const Options& options) {
  const auto sockets = find_sockets(options);
  std::vector<DaemonSnapshot> found;
  for (const std::string& socket : sockets) {
    try {
      found.push_back({socket, snapshot(options, socket)});
    } catch (const Error& error) {
      if (found.empty() && socket == sockets.back()) throw;
      std::cerr << "cuevctl: " << error.what() << '\n';
    }
  }
  return found;
}

// Inside a job the others are other jobs', which may well use the same names.
std::string choose_socket(const Options& options, const std::string& name) {
  proto::check_name(name);
  std::string own = proto::socket_path(options.socket);
  const auto sockets = proto::in_a_job() ? only_socket(own) : find_sockets(options);
  if (sockets.size() == 1) return sockets.front();

  std::vector<std::string> having;
  for (const std::string& socket : sockets) {
    if (std::ranges::count(snapshot(options, socket).objects, name, &proto::Snapshot::Object::name) != 0)
      having.push_back(socket);
  }
  const auto& candidates = having.empty() ? sockets : having;
  if (candidates.size() == 1 || candidates.front() == own) return candidates.front();
  std::string choices;
  for (const std::string& socket : candidates) choices += ' ' + quote(socket);
  throw InvalidArgument(support::format("{} could mean any of several daemons; pass --socket with one of{}",
                                        quote(name), choices));
}

Client connect(const Options& options, const std::string& socket) {
  ::setenv("CUEV_AUTOSTART", "0", 1);
  return Client::connect(
      {.socket = socket, .timeout = options.seconds ? answer_timeout(options) : default_timeout});
}

}  // namespace cuev::ctl
