#pragma once

#include <cuev/cuev.hpp>

#include "driver/files.hpp"
#include "proto/messages.hpp"
#include "proto/table.hpp"
#include "proto/wire.hpp"
#include "tests/harness/processes.hpp"

namespace cuev::test {

// A connection that speaks the protocol by hand.
class RawClient {
 public:
  explicit RawClient(const std::string& path);

  void send(std::string_view bytes) const;

  // None once the daemon has hung up.
  std::optional<proto::ReceivedReply> receive();

  // The next reply, as that kind of answer. Throws if the daemon has hung up.
  template <class Answer>
  Answer receive_as() {
    return receive().value().as<Answer>();
  }

  // Also takes the lock that keeps a client alive. Its end then drops all of this process's locks on the
  // table.
  proto::ReceivedReply greet(std::string_view hello = "{\"v\":1,\"id\":1,\"op\":\"hello\"}\n");

  // The last that has come.
  support::UniqueFd take_fd();
  [[nodiscard]] int fd() const { return socket_.get(); }

 private:
  support::UniqueFd socket_;
  proto::LineBuffer lines_;
  std::deque<support::UniqueFd> fds_;
};

// The pid of the process that listens on `path`, if one does.
std::optional<pid_t> listener_of(const std::string& path);

// Ends a process that detached from one of this test's, and waits for it.
void end_adopted(pid_t pid, int signal);

// Waits until `count` events can be created at once.
void await_free_slots(const Client& client, std::size_t count);

// A real cuevd on a private socket.
class Daemon {
 public:
  explicit Daemon(const std::vector<std::string>& flags = {}, const Environment& environment = {},
                  const std::function<void()>& prepare = {});
  Daemon(const Daemon&) = delete;
  Daemon& operator=(const Daemon&) = delete;
  ~Daemon();

  [[nodiscard]] std::string socket() const { return folder_ / "run/cuevd.sock"; }
  [[nodiscard]] const TempFolder& folder() const { return folder_; }
  [[nodiscard]] Client connect() const {
    return Client::connect({.socket = socket(), .timeout = kLongTimeout});
  }
  Program& program() { return program_; }
  pid_t pid() { return program_.process().pid(); }

  // Sends SIGTERM, and returns the exit code.
  int stop();

  void kill() { program_.process().kill(); }

  // SIGSTOP and SIGCONT.
  void pause();
  void resume();

  // What the table shows.
  [[nodiscard]] const proto::Table& table() const { return *table_; }
  [[nodiscard]] int openings() const;
  void await_sleepers(int count) const;

 private:
  [[nodiscard]] int count_holders(const std::function<bool(const proto::HolderEntry&)>& wanted) const;

  TempFolder folder_;
  Program program_;
  std::unique_ptr<proto::Table> table_;
};

// Another cuevd on the socket of one that has gone.
class Successor {
 public:
  explicit Successor(const std::string& socket);
  Successor(const Successor&) = delete;
  Successor& operator=(const Successor&) = delete;
  ~Successor();

  pid_t pid() { return program_.process().pid(); }

 private:
  Program program_;
};

}  // namespace cuev::test
