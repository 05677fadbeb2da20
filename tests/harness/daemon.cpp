#include "tests/harness/daemon.hpp"

#include <poll.h>
#include <sys/wait.h>

#include <csignal>

#include "proto/liveness.hpp"
#include "proto/socket_path.hpp"
#include "support/system_error.hpp"

namespace cuev::test {
namespace {

support::UniqueFd connect_to(const std::string& path) {
  const sockaddr_un address = proto::socket_address(path);
  support::UniqueFd socket(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (::connect(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0)
    socket.reset();
  return socket;
}

std::vector<std::string> command(const std::string& socket, const std::vector<std::string>& flags) {
  std::vector<std::string> words{built("cuevd"), "--socket", socket};
  words.insert(words.end(), flags.begin(), flags.end());
  return words;
}

}  // namespace

RawClient::RawClient(const std::string& path) : socket_(connect_to(path)) {
  if (!socket_) support::throw_errno("connect to {}", path);
}

void RawClient::send(std::string_view bytes) const {
  ::send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
}

std::optional<proto::ReceivedReply> RawClient::receive() {
  for (;;) {
    if (const auto line = lines_.take_line()) return proto::ReceivedReply(*line);
    pollfd wanted{socket_.get(), POLLIN, 0};
    if (::poll(&wanted, 1, std::chrono::milliseconds(kLongTimeout).count()) == 0)
      throw std::runtime_error("no reply");
    if (!proto::receive_some(socket_.get(), lines_, fds_)) return std::nullopt;
  }
}

proto::ReceivedReply RawClient::greet(std::string_view hello) {
  send(hello);
  auto reply = receive().value_or(proto::ReceivedReply(R"({"v":1,"error":"hung up"})"));
  if (reply.has_fd()) proto::take_process_lock(fds_.at(0).get(), reply.as<proto::Welcome>().client);
  return reply;
}

support::UniqueFd RawClient::take_fd() { return std::move(fds_.at(fds_.size() - 1)); }

std::optional<pid_t> listener_of(const std::string& path) {
  const auto socket = connect_to(path);
  return socket ? std::optional(proto::peer_of(socket.get()).pid) : std::nullopt;
}

void end_adopted(pid_t pid, int signal) {
  ::kill(pid, signal);
  wait_until("an adopted process to end", [&] { return ::waitpid(pid, nullptr, WNOHANG) == pid; });
}

void await_free_slots(const Client& client, std::size_t count) {
  wait_until("slots to come back", [&] {
    try {
      for (std::vector<SharedEvent> all; all.size() < count;) all.push_back(client.create_counter());
      return true;
    } catch (const LimitExceeded&) {
      return false;
    }
  });
}

// The table's descriptor is closed here, before this process has a lock that closing it would drop.
Daemon::Daemon(const std::vector<std::string>& flags, const Environment& environment,
               const std::function<void()>& prepare)
    : program_(command(socket(), flags), environment, prepare) {
  wait_until("cuevd to listen", [&] { return listener_of(socket()).has_value(); });
  RawClient client(socket());
  const auto welcome = client.greet().as<proto::Welcome>();
  table_ = std::make_unique<proto::Table>(client.take_fd().get(), welcome.layout);
}

Daemon::~Daemon() {
  const int exit_code = stop();
  EXPECT_NE(exit_code, -1) << "cuevd did not end on SIGTERM";
  if (testing::Test::HasFailure()) std::cerr << "cuevd's log:\n" << program_.err();
  // One that ended well left none, and a file with its pid may be that of a daemon in another PID namespace.
  if (exit_code != 0) driver::remove_files_of(pid());
}

int Daemon::stop() {
  resume();  // first, or it could cancel the SIGSTOP that LeakSanitizer waits for at the daemon's exit
  program_.process().signal(SIGTERM);
  return program_.finish();
}

void Daemon::pause() {
  program_.process().signal(SIGSTOP);
  await_stopped(pid());
}

void Daemon::resume() { program_.process().signal(SIGCONT); }

// Holder entries are handed out from the start, so the first unused one ends the search.
int Daemon::count_holders(const std::function<bool(const proto::HolderEntry&)>& wanted) const {
  int count = 0;
  for (std::uint32_t index = 0; index < table_->layout().holders && table_->holder(index).generation != 0;
       ++index) {
    const proto::HolderEntry& holder = table_->holder(index);
    if (holder.client != 0 && wanted(holder)) ++count;
  }
  return count;
}

int Daemon::openings() const {
  return count_holders([](const proto::HolderEntry& /*holder*/) { return true; });
}

void Daemon::await_sleepers(int count) const {
  wait_until("waiters to sleep", [&] {
    return count_holders([](const proto::HolderEntry& holder) { return holder.waiting_for != 0; }) == count;
  });
}

Successor::Successor(const std::string& socket) : program_(command(socket, {})) {
  wait_until("a new cuevd to listen", [&] { return listener_of(socket) == pid(); });
}

Successor::~Successor() {
  program_.process().signal(SIGTERM);
  program_.finish();
}

}  // namespace cuev::test
