#pragma once

#include <boost/asio/io_context.hpp>
#include <boost/asio/thread_pool.hpp>
#include <map>

#include "daemon/gpu_worker.hpp"
#include "daemon/registry.hpp"

namespace cuev::daemon {

// Answers requests: at once from the registry, or later when a name appears or a GPU worker has finished.
class Service {
 public:
  using Send = std::function<void(ClientId, Answer)>;

  static constexpr std::size_t kMaxUnanswered = 4096;  // for each client
  static constexpr std::size_t kMaxGpus = 128;
  static constexpr std::chrono::minutes kContextLinger{1};

  Service(boost::asio::io_context& io, TableOwner& table, Send send);

  void add_client(ClientId client, proto::Culprit who) { registry_.add_client(client, std::move(who)); }
  void handle(ClientId client, const proto::Request& request);

  // Forgets a client's unanswered requests. Its holds stay until `remove_client`.
  void hang_up(ClientId client) { unanswered_.erase(client); }
  void remove_client(ClientId client);

  void tick(Clock::time_point now) { registry_.tick(now); }
  [[nodiscard]] bool has_broken_events() const { return registry_.has_broken_events(); }
  [[nodiscard]] bool idle() const { return registry_.object_count() == 0 && unanswered_.empty(); }

  // Releases every GPU context. Returns false if a worker is stuck in the driver.
  bool stop_workers(std::chrono::nanoseconds patience);

 private:
  void dispatch(ClientId client, const proto::Request& request);
  void create(ClientId client, const proto::Request& request);
  void create_on_gpu(ClientId client, const proto::Request& request);
  void finish_create(ClientId client, const proto::Request& request, BackingPtr backing);
  BackingPtr closed_in_background(BackingPtr buffer);
  void open(ClientId client, const proto::Request& request);
  void answer_opens_of(const std::string& name);
  void put_off(ClientId client, const proto::Request& request);
  std::optional<proto::Request> take_unanswered(ClientId client, std::uint64_t id);

  template <class Action>
  void reporting_errors(ClientId client, std::uint64_t id, Action action);

  boost::asio::io_context& io_;
  Send send_;
  std::map<std::string, GpuWorker> workers_;  // before the registry, whose events go back to them
  boost::asio::thread_pool buffer_closer_{1};
  Registry registry_;
  std::map<ClientId, std::map<std::uint64_t, proto::Request>> unanswered_;
};

}  // namespace cuev::daemon
