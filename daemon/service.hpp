#pragma once

#include <boost/asio/io_context.hpp>
#include <boost/asio/thread_pool.hpp>
#include <map>

#include "daemon/helper_link.hpp"
#include "daemon/registry.hpp"
#include "daemon/unanswered.hpp"

namespace cuev::daemon {

// Answers requests: at once from the registry, or later when a name appears or a GPU worker has finished.
// service_gpus.cpp has the part about GPUs.
class Service {
 public:
  using Send = std::function<void(ClientId, Answer)>;

  static constexpr std::size_t kMaxGpus = 128;
  static constexpr std::size_t kMaxSnapshots = 16;
  // Ample for creating a context, and less than a client waits by default.
  static constexpr std::chrono::seconds kStuckAfter{20};

  Service(boost::asio::io_context& io, TableOwner& table, DriverFiles& files, std::size_t max_buffers,
          Send send);

  void add_client(ClientId client, proto::ProcessInfo who) { registry_.add_client(client, std::move(who)); }
  void handle(ClientId client, const proto::Request& request, support::UniqueFd attached = {});

  // Hangs up on it if the GPU already has one.
  void add_helper(Connection::Socket socket, const std::string& gpu, std::uint32_t pid);

  // Answers a snapshot or a break, from a process that need be no client.
  void handle_onlooker(ClientId peer, std::uint32_t pid, const proto::Request& request);

  // Forgets a client's unanswered requests. Its holds stay until `remove_client`.
  void hang_up(ClientId client) { unanswered_.take_all_of(client); }
  void remove_client(ClientId client);

  // Whether another daemon has the socket, so that new processes go there.
  void set_displaced(bool displaced);

  void tick(Clock::time_point now);
  [[nodiscard]] bool has_broken_events() const { return registry_.has_broken_events(); }
  [[nodiscard]] bool idle() const { return registry_.object_count() == 0 && unanswered_.empty(); }

  // For the journal.
  Registry& registry() { return registry_; }
  [[nodiscard]] std::vector<proto::Request> unanswered_of(ClientId client) const {
    return unanswered_.of(client);
  }
  void restore(const nlohmann::json& state, const std::function<support::UniqueFd(std::uint64_t)>& memory_of);

  // Releases every GPU context, and sends the helpers away. Returns false if a worker is stuck in the driver.
  bool stop_workers(std::chrono::nanoseconds patience);

 private:
  void dispatch(ClientId client, const proto::Request& request, support::UniqueFd attached);
  void create(ClientId client, const proto::Request& request, support::UniqueFd attached);
  void create_on_gpu(ClientId client, const proto::Request& request);
  void create_self_made(ClientId client, const proto::Request& request, support::UniqueFd memory);
  GpuWorker& worker_for(const std::string& gpu);
  void end_gpu_job(ClientId client, std::uint64_t id, BackingPtr backing, proto::Reply failure);
  void fail_creates_on(const std::string& gpu, const std::exception& error);
  void fail_stuck_creates(Clock::time_point now);
  void lose_helper(const std::string& gpu, std::uint32_t pid);
  [[nodiscard]] std::map<std::string, Clock::duration> busy_times(Clock::time_point now) const;
  void finish_create(ClientId client, const proto::Request& request, BackingPtr backing);
  void answer_opens_of(const std::string& name);
  void require_room_for_buffer() const;
  BackingPtr counted(BackingPtr buffer);
  BackingPtr make_host_buffer(std::uint64_t bytes);
  void open(ClientId client, const proto::Request& request);
  void add_to(proto::Snapshot& snapshot, std::uint32_t asker_pid) const;
  void start_snapshot(ClientId peer, std::uint32_t pid, const proto::Request& request);
  void continue_snapshot(ClientId peer, std::uint32_t pid, std::uint64_t id, SnapshotDraft draft);
  void end_snapshot(ClientId peer, const Answer& answer);

  void reporting_errors(ClientId client, std::uint64_t id, const std::function<void()>& action);

  boost::asio::io_context& io_;
  const TableOwner& table_;
  DriverFiles& files_;
  Send send_;
  std::size_t max_buffers_;
  std::size_t buffers_ = 0;
  std::size_t snapshots_ = 0;
  Clock::time_point started_ = Clock::now();
  bool displaced_ = false;
  std::map<std::string, GpuWorker> workers_;  // before the registry, whose events go back to them
  std::map<std::string, std::shared_ptr<HelperLink>> helpers_;
  boost::asio::thread_pool chores_{1};  // for what would hold up the socket
  Registry registry_;
  Unanswered unanswered_;
};

}  // namespace cuev::daemon
