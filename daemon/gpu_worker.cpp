#include "daemon/gpu_worker.hpp"

#include <boost/asio/post.hpp>

#include "daemon/log.hpp"

namespace cuev::daemon {

namespace asio = boost::asio;

GpuWorker::GpuWorker(std::string gpu, std::chrono::nanoseconds linger)
    : gpu_(std::move(gpu)),
      linger_(linger),
      work_(io_.get_executor()),
      idle_(io_),
      thread_(std::async(std::launch::async, [this] {
        io_.run();
        exporter_.reset();
      })) {}

GpuWorker::~GpuWorker() { io_.stop(); }

bool GpuWorker::stop(std::chrono::nanoseconds patience) {
  io_.stop();
  return thread_.wait_for(patience) == std::future_status::ready;
}

void GpuWorker::make(const proto::Request& request, Done done) {
  asio::post(io_, [this, request, done = std::move(done)] {
    BackingPtr backing;
    proto::Reply failure;
    try {
      backing = make_now(request);
    } catch (const std::exception& error) {
      failure = proto::failure(request.id, error);
    }
    release_context_when_idle();
    done(std::move(backing), std::move(failure));
  });
}

BackingPtr GpuWorker::make_now(const proto::Request& request) {
  if (!exporter_) {
    exporter_.emplace(gpu_);
    log::info("created a context on ", gpu_);
  }
  auto backing = std::make_shared<Backing>();
  backing->gpu = gpu_;
  if (request.kind == proto::Kind::buffer) {
    backing->bytes = request.bytes;
    backing->memory = exporter_->allocate(request.bytes);
  } else {
    const auto [event, handle] = exporter_->create_event();
    backing->handle = handle;
    backing->exported_event = std::shared_ptr<CUevent_st>(event, [this](CUevent done) { give_back(done); });
  }
  return backing;
}

void GpuWorker::give_back(CUevent event) {
  asio::post(io_, [this, event] {
    if (exporter_) exporter_->destroy_event(event);
    release_context_when_idle();
  });
}

void GpuWorker::release_context_when_idle() {
  if (!exporter_ || exporter_->has_events()) return;
  idle_.expires_after(linger_);
  idle_.async_wait([this](const boost::system::error_code& cancelled) {
    if (cancelled || !exporter_ || exporter_->has_events()) return;
    exporter_.reset();
    log::info("released the context on ", gpu_);
  });
}

}  // namespace cuev::daemon
