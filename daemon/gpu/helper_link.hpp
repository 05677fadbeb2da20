#pragma once

#include <map>

#include "daemon/gpu/gpu_worker.hpp"
#include "daemon/socket/connection.hpp"

namespace cuev::daemon {

// The daemon's end of its socket to a GPU helper (daemon/gpu/gpu_helper.hpp), which stands in for a
// `GpuWorker`.
class HelperLink : public std::enable_shared_from_this<HelperLink> {
 public:
  HelperLink(Connection::Socket socket, std::string gpu, std::function<void()> on_end);

  void start();

  // `done` runs on the socket's thread, unless the helper ends first.
  void make(const proto::Create& request, GpuWorker::Callback done);

  [[nodiscard]] Clock::duration busy_for(Clock::time_point now) const;

  // Tells the helper to go. No callback follows.
  void close();

 private:
  struct Job {
    std::uint64_t bytes;
    GpuWorker::Callback done;
  };

  void send(const proto::Request& request);
  void flush();
  void read();
  void deliver(const proto::ReceivedReply& reply);

  Connection::Socket socket_;
  std::string gpu_;
  std::function<void()> on_end_;
  std::string outbox_;
  proto::LineBuffer lines_;
  std::deque<support::UniqueFd> fds_;
  std::uint64_t last_id_ = 0;
  std::map<std::uint64_t, Job> jobs_;
  Clock::time_point last_progress_;
};

}  // namespace cuev::daemon
