#pragma once

#include <map>

#include "daemon/gpu/gpu_worker.hpp"
#include "daemon/gpu/helper_link.hpp"

namespace cuev::daemon {

// Has events and buffers made on each GPU: by its helper if it has one, and else by the daemon's own worker.
class GpuDispatcher {
 public:
  static constexpr std::size_t kMaxGpus = 128;
  // Ample for creating a context, and less than a client waits by default.
  static constexpr std::chrono::seconds kStuckAfter{20};

  // Told of the helper, as `ObjectResources::helper` names it, of its GPU, and of its pid.
  using HelperEnded = std::function<void(const void*, const std::string&, std::uint32_t)>;

  GpuDispatcher(boost::asio::io_context& io, DriverFiles& files, HelperEnded on_helper_end)
      : io_(io), files_(files), on_helper_end_(std::move(on_helper_end)) {}

  // Throws unless the GPU can take a job now.
  void require_ready(const std::string& gpu);

  // `done` runs on the socket's thread, unless a helper ends first.
  void make(const proto::Create& request, GpuWorker::Callback done);

  // Hangs up on it if the GPU already has one.
  void add_helper(Connection::Socket socket, const std::string& gpu, std::uint32_t pid);

  // How long each GPU in use has been at its current job.
  [[nodiscard]] std::map<std::string, Clock::duration> busy_times(Clock::time_point now) const;
  static CudaError stuck_error(const std::string& gpu);

  // Releases every GPU context, and tells the helpers to end. Returns false if a worker is stuck in the
  // driver.
  bool stop(std::chrono::nanoseconds timeout);

 private:
  GpuWorker& worker_for(const std::string& gpu);

  boost::asio::io_context& io_;
  DriverFiles& files_;
  HelperEnded on_helper_end_;
  std::map<std::string, GpuWorker> workers_;
  std::map<std::string, std::shared_ptr<HelperLink>> helpers_;
};

}  // namespace cuev::daemon
