#pragma once

#include <atomic>
#include <cuev/timeout.hpp>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_set>
#include <vector>

#include "client/connection/request_socket.hpp"
#include "proto/table.hpp"
#include "support/event_fd.hpp"

namespace cuev::detail {

// What a higher layer does on a session's thread, and as the process exits.
class SessionTask {
 public:
  // How long the thread may sleep if nothing wakes it; none for no limit.
  virtual std::optional<std::chrono::milliseconds> longest_sleep() = 0;
  // The session is lost. Returns the holder entries that are in use, to which none may be added from now on.
  virtual std::unordered_set<std::uint32_t> on_hang_up() = 0;
  // Returns false once the session is lost and nothing is left to do.
  virtual bool run_once() = 0;
  virtual void prepare_for_exit(support::Deadline deadline) = 0;

 protected:
  ~SessionTask() = default;
};

// This process's connection to one daemon, and its mapping of that daemon's table. Its thread sends what
// callers could not, notices the daemon's end, and runs the task. That thread never calls CUDA.
class Session : public std::enable_shared_from_this<Session> {
 public:
  static std::shared_ptr<Session> greet(const std::string& path, support::UniqueFd socket,
                                        support::Deadline deadline);
  Session(std::string path, std::unique_ptr<RequestSocket> requests, Response<proto::Welcome> welcome);

  [[nodiscard]] const std::string& socket() const { return path_; }
  [[nodiscard]] std::uint64_t table_id() const { return table_id_; }
  [[nodiscard]] std::uint64_t client_id() const { return client_id_; }
  [[nodiscard]] int table_fd() const { return table_fd_; }
  [[nodiscard]] const proto::Table& table() const { return table_; }

  [[nodiscard]] bool lost() const { return lost_ || table_.header().stopped == table_id_; }
  // Asks the kernel, and so may know before `lost` does.
  [[nodiscard]] bool has_hung_up() const { return requests_->has_hung_up(); }
  // Whether the daemon will never touch the table again. One that has only hung up still may.
  [[nodiscard]] bool daemon_has_ended() const;

  // Returns the operation's answer, or none at the deadline.
  template <class Operation, class Answer = Operation::Answer>
  std::optional<Response<Answer>> try_call(const Operation& operation, support::Deadline deadline,
                                           const RequestSocket::Ticker& ticker = {}) {
    auto response = try_exchange(operation, deadline, ticker, {});
    if (!response) return std::nullopt;
    return std::move(*response).template as<Answer>();
  }

  // Throws `TimeoutError` instead.
  template <class Operation, class Answer = Operation::Answer>
  Response<Answer> call(const Operation& operation, Timeout timeout, support::UniqueFd attached = {}) {
    return exchange(operation, timeout, std::move(attached)).template as<Answer>();
  }

  // For an operation that has no answer. None of these blocks.
  void post(proto::Operation operation);
  void send_close(std::uint64_t opening, bool linger) { post(proto::Close{opening, linger}); }
  void cancel(std::uint64_t opening) { post(proto::Cancel{opening}); }
  void send_broken(std::uint64_t opening) { post(proto::ReportBroken{opening}); }

  // A higher layer's object for this session, made from it on first use. Its constructor must not call this.
  template <class Service>
  Service& service() {
    static char key = 0;  // its address stands for the type
    const std::lock_guard lock(services_mutex_);
    std::shared_ptr<void>& made = services_[&key];
    if (!made) made = std::make_shared<Service>(*this);
    return *static_cast<Service*>(made.get());
  }

  // The task must be one of the services.
  void set_task(SessionTask& task) { task_ = &task; }
  void wake_thread() const { wake_.signal(); }
  // The thread calls `at_end` when the daemon has gone and the task is over.
  void start_thread(std::function<void(const Session&)> at_end);

  void prepare_for_exit(support::Deadline deadline) const;
  void close_inherited_descriptors() const;

 private:
  std::optional<RawResponse> try_exchange(proto::Operation operation, support::Deadline deadline,
                                          const RequestSocket::Ticker& ticker, support::UniqueFd attached);
  RawResponse exchange(proto::Operation operation, Timeout timeout, support::UniqueFd attached);
  void run();
  [[nodiscard]] bool sleep(bool watch_socket) const;
  void give_up_unanswered_entries(const std::unordered_set<std::uint32_t>& in_use) const;

  std::string path_;
  std::unique_ptr<RequestSocket> requests_;
  std::uint64_t table_id_;
  std::uint64_t client_id_;
  int table_fd_;
  std::shared_ptr<const void> table_files_;
  proto::Table table_;
  support::EventFd wake_;
  std::atomic<bool> lost_{false};
  std::atomic<SessionTask*> task_{nullptr};
  std::mutex services_mutex_;
  std::map<const char*, std::shared_ptr<void>> services_;  // last, since they use the table
};

}  // namespace cuev::detail
