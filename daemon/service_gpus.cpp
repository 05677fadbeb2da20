// Who makes an event or a buffer on a GPU: the daemon's own worker, else a helper, else the client.
#include <boost/asio/post.hpp>

#include <fmt/format.h>
#include "daemon/log.hpp"
#include "daemon/service.hpp"
#include "driver/gpus.hpp"

namespace cuev::daemon {

using proto::Kind;
using proto::Request;

namespace {

CudaError stuck_driver(const std::string& gpu) {
  return {fmt::format("a call into the NVIDIA driver for {} has not returned in {} s; check nvidia-smi and "
                      "the kernel's log, or use counters and host buffers",
                      gpu, Service::kStuckAfter.count()),
          CUDA_ERROR_TIMEOUT};
}

}  // namespace

GpuWorker& Service::worker_for(const std::string& gpu) {
  if (!workers_.contains(gpu)) {
    std::erase_if(workers_, [](const auto& entry) { return entry.second.is_useless(); });
    if (workers_.size() >= kMaxGpus)
      throw LimitExceeded(fmt::format("the daemon is already at work on {} GPUs; try again", kMaxGpus));
  }
  return workers_.try_emplace(gpu, gpu, GpuWorker::kLinger, files_).first->second;
}

// The name is not reserved meanwhile: whoever finishes first gets it, and the loser's backing is dropped.
void Service::create_on_gpu(ClientId client, const Request& request) {
  const auto ask = [&](auto& maker, GpuWorker::Done done) {
    if (maker.busy_for(Clock::now()) >= kStuckAfter) throw stuck_driver(request.gpu);
    unanswered_.add(client, request);
    maker.make(request, std::move(done));
  };
  if (const auto helper = helpers_.find(request.gpu); helper != helpers_.end()) {
    return ask(*helper->second, [this, client, id = request.id](BackingPtr backing, proto::Reply failure) {
      if (backing && backing->memory) backing = dropped_on(chores_.get_executor(), std::move(backing));
      end_gpu_job(client, id, std::move(backing), std::move(failure));
    });
  }
  ask(worker_for(request.gpu), [this, client, id = request.id](BackingPtr backing, proto::Reply failure) {
    // Even an exclusive GPU may admit a helper, which has the client's MPS server.
    if (failure.maker != proto::Maker::unknown) failure.maker = proto::Maker::helper;
    boost::asio::post(io_, [this, client, id, backing = std::move(backing), failure = std::move(failure)] {
      end_gpu_job(client, id, backing, failure);
    });
  });
}

void Service::end_gpu_job(ClientId client, std::uint64_t id, BackingPtr backing, proto::Reply failure) {
  const auto wanted = unanswered_.take(client, id);
  if (!wanted) return;
  failure.id = id;
  if (!backing) return send_(client, {std::move(failure)});
  reporting_errors(client, id, [&] { finish_create(client, *wanted, std::move(backing)); });
}

void Service::create_self_made(ClientId client, const Request& request, support::UniqueFd memory) {
  auto backing = std::make_shared<Backing>();
  backing->gpu = request.gpu;
  if (request.kind == Kind::ipc) return finish_create(client, request, std::move(backing));
  backing->bytes = request.bytes;
  backing->memory = std::move(memory);
  finish_create(client, request, dropped_on(chores_.get_executor(), std::move(backing)));
}

void Service::add_helper(Connection::Socket socket, const std::string& gpu, std::uint32_t pid) {
  if (!driver::is_uuid(gpu) || helpers_.contains(gpu) || helpers_.size() >= kMaxGpus) return;
  log::info("pid {} helps with {}", pid, gpu);
  const auto link =
      std::make_shared<HelperLink>(std::move(socket), gpu, [this, gpu, pid] { lose_helper(gpu, pid); });
  helpers_.emplace(gpu, link);
  link->start();
}

void Service::lose_helper(const std::string& gpu, std::uint32_t pid) {
  log::info("the helper for {} has ended", gpu);
  registry_.lose_exporter(helpers_.extract(gpu).mapped().get(), {pid, "cuevd"});
  fail_creates_on(gpu,
                  proto::Referral("the helper for " + gpu + " has ended; try again", proto::Maker::helper));
}

void Service::fail_creates_on(const std::string& gpu, const std::exception& error) {
  for (const auto& [client, create] : unanswered_.take_creates_on(gpu))
    send_(client, {proto::failure(create.id, error)});
}

std::map<std::string, Clock::duration> Service::busy_times(Clock::time_point now) const {
  std::map<std::string, Clock::duration> times;
  for (const auto& [gpu, worker] : workers_) {
    if (!worker.is_useless()) times[gpu] = worker.busy_for(now);
  }
  for (const auto& [gpu, helper] : helpers_) times[gpu] = helper->busy_for(now);
  return times;
}

void Service::fail_stuck_creates(Clock::time_point now) {
  for (const auto& [gpu, busy] : busy_times(now)) {
    if (busy >= kStuckAfter) fail_creates_on(gpu, stuck_driver(gpu));
  }
}

bool Service::stop_workers(std::chrono::nanoseconds patience) {
  const support::Deadline deadline(patience);
  for (const auto& [gpu, helper] : helpers_) helper->close();
  bool all_stopped = true;
  for (auto& [gpu, worker] : workers_) all_stopped = worker.stop(deadline.left()) && all_stopped;
  return all_stopped;
}

}  // namespace cuev::daemon
