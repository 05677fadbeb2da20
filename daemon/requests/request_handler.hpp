#pragma once

#include <nlohmann/json_fwd.hpp>

#include "daemon/gpu/gpu_dispatcher.hpp"
#include "daemon/registry/registry.hpp"
#include "daemon/requests/buffer_quota.hpp"
#include "daemon/requests/pending_requests.hpp"
#include "daemon/requests/snapshot_writer.hpp"

namespace cuev::daemon {

// Answers requests: at once from the registry, or later when a name appears or a GPU's job has finished.
class RequestHandler {
 public:
  using Send = std::function<void(ClientId, Response)>;

  // With `links_kept`, kept objects get host memory that can outlast the daemon
  // (daemon/standby/job_store.hpp).
  RequestHandler(boost::asio::io_context& io, TableAllocator& table, DriverFiles& files,
                 std::size_t max_buffers, Send send, bool links_kept = false);

  void add_client(ClientId client, proto::ProcessInfo who) { registry_.add_client(client, std::move(who)); }
  void handle(ClientId client, const proto::Request& request, support::UniqueFd attached = {});

  // A snapshot or a break may come from a process that is no client.
  static bool is_inspection(const proto::Request& request);
  void handle_inspector(ClientId peer, std::uint32_t pid, const proto::Request& request);

  // Forgets a client's pending requests. Its openings stay until `remove_client`.
  void hang_up(ClientId client) { pending_.take_all_of(client); }
  void remove_client(ClientId client);

  // Whether another daemon has the socket, so that new processes go there.
  void set_displaced(bool displaced);

  void tick(Clock::time_point now);
  [[nodiscard]] bool has_broken_events() const { return !registry_.state().quarantine.empty(); }
  [[nodiscard]] bool idle() const { return registry_.empty() && pending_.empty(); }

  GpuDispatcher& gpus() { return gpus_; }
  Registry& registry() { return registry_; }
  [[nodiscard]] const PendingRequests& pending() const { return pending_; }

  // Takes up the registry that another daemon saved. `memory_of` gives each object's descriptor, by its id.
  void restore(const nlohmann::json& saved, const std::function<support::UniqueFd(std::uint64_t)>& memory_of);

 private:
  void reporting_errors(ClientId client, std::uint64_t id, const std::function<void()>& action);
  void dispatch(ClientId client, const proto::Request& request, support::UniqueFd attached);

  void create(ClientId client, const proto::Request& request, support::UniqueFd attached);
  void create_channel(const Requester& from, const proto::CreateChannel& create);
  void create_queue(const Requester& from, const proto::CreateQueue& create);
  void create_on_gpu(ClientId client, const proto::Request& request);
  void create_linkable_buffer(ClientId client, const proto::Request& request);
  void handle_rivals_for(const std::string& name);
  void finish_pending_create(ClientId client, std::uint64_t id, ResourcesPtr made, proto::Failure failure);
  void finish_create(ClientId client, const proto::Request& request, ResourcesPtr resources);
  void fail_creates_on(const std::string& gpu, const std::exception& error);
  void lose_helper(const void* helper, const std::string& gpu, std::uint32_t pid);
  ResourcesPtr freed_in_background(ResourcesPtr resources);

  void open_by_name(ClientId client, const proto::Request& request, const proto::OpenByName& open);
  void open_by_id(const Requester& from, const proto::OpenById& open);
  void join_as_producer(const Requester& from, const proto::JoinAsProducer& join);
  void check_not_displaced() const;
  void answer_opens_of(const std::string& name);

  void start_snapshot(ClientId peer, std::uint32_t pid, const proto::Request& request);
  void add_to(proto::Snapshot& snapshot, std::uint32_t asker_pid) const;

  boost::asio::io_context& io_;
  Send send_;
  bool links_kept_;
  Clock::time_point started_ = Clock::now();
  bool displaced_ = false;
  // These three come before the registry, whose objects' resources go back to them.
  BufferQuota quota_;
  GpuDispatcher gpus_;
  boost::asio::thread_pool background_{1};  // for what would hold up the socket
  Registry registry_;
  PendingRequests pending_;
  // By the name of a linkable buffer that is being allocated, the other requests to create it.
  std::map<std::string, std::vector<std::pair<ClientId, std::uint64_t>>> rivals_;
  SnapshotWriter snapshots_;
};

}  // namespace cuev::daemon
