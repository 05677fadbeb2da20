#include "client/connection/session.hpp"

#include <poll.h>

#include <array>

#include "client/base/background_thread.hpp"
#include "client/connection/connect.hpp"
#include "client/process/fork.hpp"
#include "client/process/program_name.hpp"
#include "proto/domain.hpp"
#include "proto/liveness.hpp"
#include "support/format.hpp"
#include "support/text.hpp"

namespace cuev::detail {
namespace {

// This process's descriptors of each table. Those of one table close together, because closing any one of
// them drops all of the process's locks on the table, and so makes it look dead.
class TableFiles {
 public:
  std::shared_ptr<const void> keep(std::uint64_t table, support::UniqueFd fd) {
    const std::lock_guard lock(mutex_);
    std::erase_if(by_table_, [](const auto& entry) { return entry.second.expired(); });
    auto files = by_table_[table].lock();
    if (!files) by_table_[table] = files = std::make_shared<std::vector<support::UniqueFd>>();
    files->push_back(std::move(fd));
    return files;
  }

 private:
  std::mutex mutex_;
  std::map<std::uint64_t, std::weak_ptr<std::vector<support::UniqueFd>>> by_table_;
};

[[noreturn]] void throw_no_answer(const std::string& path, const std::string& gpu = {}) {
  throw TimeoutError(support::format(
      "the daemon at {} did not answer in time; check that it is not stopped, {}or allow longer",
      support::quote(path),
      gpu.empty() ? "" : support::format("and with nvidia-smi that the driver is not stuck on {}, ", gpu)));
}

}  // namespace

std::shared_ptr<Session> Session::greet(const std::string& path, support::UniqueFd socket,
                                        support::Deadline deadline) {
  auto requests = std::make_unique<RequestSocket>(std::move(socket));
  auto hello = requests->call(proto::Hello{program_name(), proto::own_domain()}, deadline);
  if (!hello) throw_no_answer(path);
  if (!hello->fd) {
    throw InvalidArgument(
        support::format("what listens on {} is not cuevd; choose another socket", support::quote(path)));
  }
  auto welcome = std::move(*hello).as<proto::Welcome>();
  const bool wants_standby = welcome.wants_standby;
  auto session = std::make_shared<Session>(path, std::move(requests), std::move(welcome));
  if (wants_standby) start_standby(path, deadline);
  return session;
}

Session::Session(std::string path, std::unique_ptr<RequestSocket> requests, Response<proto::Welcome> welcome)
    : path_(std::move(path)),
      requests_(std::move(requests)),
      table_id_(welcome.table),
      client_id_(welcome.client),
      table_fd_(welcome.fd.get()),
      table_files_(PerProcess<TableFiles>::get().keep(table_id_, std::move(welcome.fd))),
      table_(table_fd_, welcome.layout) {
  proto::take_process_lock(table_fd_, client_id_);
}

bool Session::daemon_has_ended() const {
  return table_.header().stopped == table_id_ || !proto::daemon_is_alive(table_fd_);
}

std::optional<RawResponse> Session::try_exchange(proto::Operation operation, support::Deadline deadline,
                                                 const RequestSocket::Ticker& ticker,
                                                 support::UniqueFd attached) {
  try {
    auto response = requests_->call(std::move(operation), deadline, ticker, std::move(attached));
    if (!response) wake_thread();  // the cancel may be waiting for room in the socket
    return response;
  } catch (const DaemonLost&) {
    lost_ = true;
    throw;
  } catch (...) {
    if (requests_->flush()) wake_thread();  // the same, after an interrupt
    throw;
  }
}

RawResponse Session::exchange(proto::Operation operation, Timeout timeout, support::UniqueFd attached) {
  const auto* create = std::get_if<proto::Create>(&operation);
  const std::string gpu = create != nullptr ? create->gpu : "";
  auto response =
      try_exchange(std::move(operation), support::Deadline(timeout.duration()), {}, std::move(attached));
  if (!response) throw_no_answer(path_, gpu);
  return std::move(*response);
}

void Session::post(proto::Operation operation) {
  requests_->post(std::move(operation));
  if (requests_->flush()) wake_thread();
}

void Session::start_thread(std::function<void(const Session&)> at_end) {
  start_background_thread("cuev", [self = shared_from_this(), at_end = std::move(at_end)] {
    self->run();
    at_end(*self);
  });
}

// `lost_` is stored before `task_` is loaded. So a task that this misses finds the session lost, and takes no
// holder entry.
void Session::run() {
  for (bool is_connected = true;;) {
    const bool hangs_up = sleep(is_connected);
    if (hangs_up) lost_ = true;
    SessionTask* task = task_;
    if (hangs_up) {
      is_connected = false;
      give_up_unanswered_entries(task != nullptr ? task->on_hang_up() : std::unordered_set<std::uint32_t>());
    }
    const bool has_work = task != nullptr && task->run_once();
    if (!is_connected && !has_work) return;
  }
}

// Returns whether the daemon has hung up.
bool Session::sleep(bool watch_socket) const {
  SessionTask* task = task_;
  const auto limit = task != nullptr ? task->longest_sleep() : std::nullopt;
  const auto events = static_cast<short>(requests_->flush() ? POLLRDHUP | POLLOUT : POLLRDHUP);
  std::array<pollfd, 2> wanted{{{watch_socket ? requests_->fd() : -1, events, 0}, {wake_.fd(), POLLIN, 0}}};
  ::poll(wanted.data(), wanted.size(), limit ? static_cast<int>(limit->count()) : -1);
  wake_.drain();
  return (wanted[0].revents & ~POLLOUT) != 0;
}

// The daemon went before its answer, or a cancel, arrived.
void Session::give_up_unanswered_entries(const std::unordered_set<std::uint32_t>& in_use) const {
  for (std::uint32_t index = 0; index < table_.holders_used(); ++index) {
    proto::HolderEntry& holder = table_.holder(index);
    if (holder.client != client_id_ || holder.left != 0 || in_use.contains(index)) continue;
    holder.recorder = 0;
    holder.left = 1;
  }
}

void Session::prepare_for_exit(support::Deadline deadline) const {
  if (SessionTask* task = task_) task->prepare_for_exit(deadline);
}

void Session::close_inherited_descriptors() const {
  ::close(requests_->fd());
  ::close(wake_.fd());
}

}  // namespace cuev::detail
