#include "daemon/gpu/gpu_worker.hpp"

#include <boost/asio/post.hpp>

#include "daemon/base/log.hpp"
#include "driver/gpus.hpp"

namespace cuev::daemon {

namespace asio = boost::asio;

namespace {

// Only a client of an older release shows these.
void check_can_use(const std::string& gpu) {
  CUdevice device = 0;
  try {
    device = driver::find_gpu(gpu);
  } catch (const Error& error) {
    throw proto::Referral(error.what(), proto::Maker::helper);
  }
  if (!driver::is_exclusive(device)) return;
  throw proto::Referral(
      gpu + " is in exclusive-process mode, so cuevd leaves it to its user; upgrade this program's cuev",
      proto::Maker::client);
}

}  // namespace

GpuWorker::GpuWorker(std::string gpu, std::chrono::nanoseconds idle_timeout, DriverFiles& files)
    : gpu_(std::move(gpu)),
      idle_timeout_(idle_timeout),
      files_(files),
      work_(io_.get_executor()),
      idle_(io_),
      thread_(std::async(std::launch::async, [this] {
        io_.run();
        exporter_.reset();
      })) {}

GpuWorker::~GpuWorker() { io_.stop(); }

bool GpuWorker::stop(std::chrono::nanoseconds timeout) {
  io_.stop();
  return thread_.wait_for(timeout) == std::future_status::ready;
}

support::Clock::duration GpuWorker::busy_for(support::Clock::time_point now) const {
  return now - std::min(now, busy_since_.load());
}

template <class Job>
void GpuWorker::run_timed(const Job& job) {
  busy_since_ = support::Clock::now();
  job();
  busy_since_ = support::Clock::time_point::max();
}

void GpuWorker::make(const proto::Create& request, Callback done) {
  ++jobs_;
  asio::post(io_, [this, request, done = std::move(done)] {
    ResourcesPtr resources;
    proto::Failure failure;
    run_timed([&] {
      try {
        resources = make_now(request);
      } catch (const std::exception& error) {
        failure = proto::Failure::from(error);
      }
    });
    release_context_when_idle();
    --jobs_;
    done(std::move(resources), std::move(failure));
  });
}

ResourcesPtr GpuWorker::make_now(const proto::Create& request) {
  if (!exporter_) {
    check_can_use(gpu_);
    exporter_.emplace(gpu_, files_);
    found_gpu_ = true;
    log::info("created a context on {}", gpu_);
  }
  auto resources = std::make_shared<ObjectResources>();
  resources->gpu = gpu_;
  if (request.kind == proto::Kind::buffer) {
    resources->bytes = request.bytes;
    resources->memory = exporter_->allocate(request.bytes);
    return destroyed_on(io_.get_executor(), std::move(resources));
  }
  const auto [event, handle] = exporter_->create_event();
  resources->handle = handle;
  resources->exported_event =
      std::shared_ptr<CUevent_st>(event, [this](CUevent done) { release_event(done); });
  return resources;
}

void GpuWorker::release_event(CUevent event) {
  asio::post(io_, [this, event] {
    if (exporter_) run_timed([&] { exporter_->destroy_event(event); });
    release_context_when_idle();
  });
}

void GpuWorker::release_context_when_idle() {
  if (!exporter_ || exporter_->has_events()) return;
  idle_.expires_after(idle_timeout_);
  idle_.async_wait([this](const boost::system::error_code& cancelled) {
    if (cancelled || !exporter_ || exporter_->has_events()) return;
    run_timed([&] { exporter_.reset(); });
    log::info("released the context on {}", gpu_);
  });
}

}  // namespace cuev::daemon
