#include "daemon/gpu/gpu_dispatcher.hpp"

#include <boost/asio/post.hpp>

#include "daemon/base/log.hpp"
#include "driver/gpus.hpp"
#include "support/format.hpp"

namespace cuev::daemon {

CudaError GpuDispatcher::stuck_error(const std::string& gpu) {
  return {
      support::format("a call into the NVIDIA driver for {} has not returned in {} s; check nvidia-smi and "
                      "the kernel's log, or use counters and host buffers",
                      gpu, kStuckAfter.count()),
      CUDA_ERROR_TIMEOUT};
}

GpuWorker& GpuDispatcher::worker_for(const std::string& gpu) {
  if (!workers_.contains(gpu)) {
    std::erase_if(workers_, [](const auto& entry) { return entry.second.is_unused(); });
    if (workers_.size() >= kMaxGpus)
      throw LimitExceeded(support::format("the daemon is already at work on {} GPUs; try again", kMaxGpus));
  }
  return workers_.try_emplace(gpu, gpu, GpuWorker::kIdleTimeout, files_).first->second;
}

void GpuDispatcher::require_ready(const std::string& gpu) {
  const auto helper = helpers_.find(gpu);
  const auto now = Clock::now();
  const auto busy = helper != helpers_.end() ? helper->second->busy_for(now) : worker_for(gpu).busy_for(now);
  if (busy >= kStuckAfter) throw stuck_error(gpu);
}

void GpuDispatcher::make(const proto::Create& request, GpuWorker::Callback done) {
  if (const auto helper = helpers_.find(request.gpu); helper != helpers_.end())
    return helper->second->make(request, std::move(done));
  worker_for(request.gpu)
      .make(request, [this, done = std::move(done)](ResourcesPtr made, proto::Failure failure) {
        // Even an exclusive GPU may admit a helper, which has the client's MPS server.
        if (failure.maker != proto::Maker::unknown) failure.maker = proto::Maker::helper;
        boost::asio::post(
            io_, [done, made = std::move(made), failure = std::move(failure)] { done(made, failure); });
      });
}

void GpuDispatcher::add_helper(Connection::Socket socket, const std::string& gpu, std::uint32_t pid) {
  if (!driver::is_uuid(gpu) || helpers_.contains(gpu) || helpers_.size() >= kMaxGpus) return;
  log::info("pid {} helps with {}", pid, gpu);
  const auto link = std::make_shared<HelperLink>(std::move(socket), gpu, [this, gpu, pid] {
    log::info("the helper for {} has ended", gpu);
    on_helper_end_(helpers_.extract(gpu).mapped().get(), gpu, pid);
  });
  helpers_.emplace(gpu, link);
  link->start();
}

std::map<std::string, Clock::duration> GpuDispatcher::busy_times(Clock::time_point now) const {
  std::map<std::string, Clock::duration> times;
  for (const auto& [gpu, worker] : workers_) {
    if (!worker.is_unused()) times[gpu] = worker.busy_for(now);
  }
  for (const auto& [gpu, helper] : helpers_) times[gpu] = helper->busy_for(now);
  return times;
}

bool GpuDispatcher::stop(std::chrono::nanoseconds timeout) {
  const support::Deadline deadline(timeout);
  for (const auto& [gpu, helper] : helpers_) helper->close();
  bool all_stopped = true;
  for (auto& [gpu, worker] : workers_) all_stopped = worker.stop(deadline.left()) && all_stopped;
  return all_stopped;
}

}  // namespace cuev::daemon
