#include "daemon/gpu/gpu_helper.hpp"

#include <boost/asio/signal_set.hpp>
#include <map>
#include <random>

#include "daemon/base/detach.hpp"
#include "daemon/gpu/gpu_worker.hpp"
#include "daemon/socket/connection.hpp"
#include "daemon/socket/stale_files.hpp"
#include "driver/gpus.hpp"
#include "proto/socket_path.hpp"
#include "support/format.hpp"

namespace cuev::daemon {
namespace {

using boost::system::error_code;

class GpuHelper {
 public:
  GpuHelper(support::UniqueFd socket, const std::string& gpu, DriverFiles& files)
      : worker_(gpu, GpuWorker::kIdleTimeout, files),
        connection_(std::make_shared<Connection>(
            socket_from(io_, std::move(socket)), [this](const proto::Request& request) { handle(request); },
            [this] { io_.stop(); })) {}

  // Returns false if a driver call is stuck.
  bool run() {
    signals_.async_wait([this](const error_code& /*cancelled*/, int /*number*/) { io_.stop(); });
    connection_->start();
    stop_when_idle();
    io_.run();
    connection_->close();  // first, so that the daemon withdraws the handles
    events_.clear();
    if (!worker_.stop(GpuWorker::kDriverTimeout)) return false;
    // The worker's last results must go before it does.
    io_.restart();
    io_.poll();
    events_.clear();
    return true;
  }

 private:
  void handle(const proto::Request& request) {
    if (request.get_if<proto::Hello>() != nullptr) announce_readiness();
    if (const auto* close = request.get_if<proto::Close>()) events_.erase(close->opening);
    if (const auto* create = request.get_if<proto::Create>()) make(request.id, *create);
    stop_when_idle();
  }

  void make(std::uint64_t id, const proto::Create& create) {
    ++jobs_;
    worker_.make(create, [this, id](ResourcesPtr made, proto::Failure failure) {
      boost::asio::post(io_, [this, id, made = std::move(made), failure = std::move(failure)] {
        --jobs_;
        stop_when_idle();
        if (!made) return connection_->send({{id, failure}});
        if (made->memory) return connection_->send({{id, proto::Exported{}}, {made, &made->memory}});
        events_[id] = made;
        connection_->send({{id, proto::Exported{made->handle}}});
      });
    });
  }

  void stop_when_idle() {
    idle_.expires_after(GpuWorker::kIdleTimeout);
    idle_.async_wait([this](const error_code& cancelled) {
      if (!cancelled && jobs_ == 0 && events_.empty()) io_.stop();
    });
  }

  boost::asio::io_context io_{1};
  boost::asio::signal_set signals_{io_, SIGTERM, SIGINT};
  boost::asio::steady_timer idle_{io_};
  GpuWorker worker_;
  std::shared_ptr<Connection> connection_;
  std::map<std::uint64_t, ResourcesPtr> events_;
  int jobs_ = 0;
};

}  // namespace

void help_with_gpu(const std::string& socket, const std::string& gpu) {
  driver::find_gpu(gpu);
  support::UniqueFd daemon = proto::try_connect(socket);
  if (!daemon) return;
  proto::send_some(daemon.get(), proto::encode(proto::Request{.operation = proto::OfferGpu{gpu}}));

  DriverFiles files;
  std::optional<SocketLock> list;  // its file lists the driver's files
  try {
    list.emplace(std::filesystem::path(socket).replace_filename(
        support::format("cuevd-helper-{:x}", std::random_device()())));
    files.take_over(list->fd());
    remove_stale_files_beside(*list);
  } catch (const Error&) {
    // Expected: a container has mounted the folder read-only.
  }
  GpuHelper helper(std::move(daemon), gpu, files);
  const bool stopped = helper.run();
  files.remove_own();
  list.reset();
  if (!stopped) std::_Exit(1);
}

}  // namespace cuev::daemon
