#pragma once

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/steady_timer.hpp>
#include <functional>
#include <future>
#include <optional>

#include "daemon/gpu/gpu_exporter.hpp"
#include "daemon/registry/object_resources.hpp"
#include "proto/messages.hpp"
#include "support/deadline.hpp"

namespace cuev::daemon {

// The one thread that calls CUDA for a GPU, so that a slow or stuck call delays nothing else.
// It creates the context on first use, and releases it when it has had no event for `idle_timeout`.
class GpuWorker {
 public:
  // Called on the worker's thread, with the resources or else the failure.
  using Callback = std::function<void(ResourcesPtr, proto::Failure)>;

  static constexpr std::chrono::minutes kIdleTimeout{1};
  // For `stop`.
  static constexpr std::chrono::seconds kDriverTimeout{10};

  GpuWorker(std::string gpu, std::chrono::nanoseconds idle_timeout, DriverFiles& files);
  GpuWorker(const GpuWorker&) = delete;
  GpuWorker& operator=(const GpuWorker&) = delete;
  ~GpuWorker();

  // Makes the `ipc` event or the buffer that `request` asks for. It must be dropped before the worker is.
  void make(const proto::Create& request, Callback done);

  // How long it has been at its current job; zero between jobs.
  [[nodiscard]] support::Clock::duration busy_for(support::Clock::time_point now) const;

  // Whether it has no job, and has never found its GPU.
  [[nodiscard]] bool is_unused() const { return jobs_ == 0 && !found_gpu_; }

  // Releases the context. Returns false if the driver has not let it within `timeout`.
  bool stop(std::chrono::nanoseconds timeout);

 private:
  template <class Job>
  void run_timed(const Job& job);
  ResourcesPtr make_now(const proto::Create& request);
  void release_event(CUevent event);
  void release_context_when_idle();

  std::string gpu_;
  std::chrono::nanoseconds idle_timeout_;
  DriverFiles& files_;
  std::atomic<int> jobs_{0};
  std::atomic<bool> found_gpu_{false};
  std::atomic<support::Clock::time_point> busy_since_{support::Clock::time_point::max()};
  boost::asio::io_context io_;
  boost::asio::executor_work_guard<boost::asio::io_context::executor_type> work_;
  boost::asio::steady_timer idle_;
  std::optional<GpuExporter> exporter_;
  std::future<void> thread_;
};

}  // namespace cuev::daemon
