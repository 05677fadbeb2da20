#pragma once

#include "client/context_view.hpp"
#include "client/link.hpp"
#include "client/loop/poller.hpp"
#include "client/process.hpp"
#include "client/sentry.hpp"
#include "client/watcher.hpp"
#include "proto/table.hpp"

namespace cuev::detail {

// This process's connection to one daemon, and its mapping of that daemon's table.
class Session : public std::enable_shared_from_this<Session> {
 public:
  static std::shared_ptr<Session> greet(const std::string& path, support::UniqueFd socket,
                                        support::Deadline deadline);

  Session(std::string path, std::unique_ptr<Link> link, Response hello);

  [[nodiscard]] const std::string& socket() const { return path_; }
  [[nodiscard]] std::uint64_t table_id() const { return table_id_; }
  [[nodiscard]] std::uint64_t client_id() const { return client_id_; }
  [[nodiscard]] int table_fd() const { return table_fd_; }
  [[nodiscard]] const proto::Table& table() const { return table_; }
  [[nodiscard]] bool lost() const { return lost_ || table_.header().stopped == table_id_; }
  // Whether the daemon will never touch the table again. One that has only hung up still may.
  [[nodiscard]] bool daemon_has_ended() const;
  void mark_lost() { lost_ = true; }

  Link& link() { return *link_; }
  Watcher& watcher() { return watcher_; }
  Sentry& sentry() { return sentry_; }
  Poller& poller() { return poller_; }
  ContextViews& views() { return views_; }

  // None at the deadline.
  std::optional<Response> try_call(const proto::Request& request, support::Deadline deadline,
                                   const Link::Ticker& ticker = {}, support::UniqueFd attached = {});

  // Throws `TimeoutError` instead.
  Response call(const proto::Request& request, Timeout timeout, support::UniqueFd attached = {});

  // Tells the daemon that a hold is closed, without blocking.
  void send_close(std::uint64_t hold, bool linger);

  void cancel(std::uint64_t hold) { post({.op = proto::Op::close, .hold = hold, .cancel = true}); }
  void send_broken(std::uint64_t hold) { post({.op = proto::Op::broken, .hold = hold}); }

  // For a request that has no reply.
  void post(const proto::Request& request);

  // Has the deferred deleter wait for the GPU work that is queued now, and then call `then`. With none to
  // wait for, this thread may call it.
  void after_streams(std::function<void(Drained)> then);

  void start_watching();
  void prepare_for_exit(support::Deadline deadline);
  void close_inherited_descriptors() const;

 private:
  std::string path_;
  std::unique_ptr<Link> link_;
  std::uint64_t table_id_;
  std::uint64_t client_id_;
  int table_fd_;
  std::shared_ptr<TableFiles> table_files_;
  proto::Table table_;
  ContextViews views_;
  Watcher watcher_;
  Sentry sentry_;
  Poller poller_;
  std::atomic<bool> lost_{false};
};

}  // namespace cuev::detail
