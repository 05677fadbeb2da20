#include "daemon/standby/standby.hpp"

#include <poll.h>

#include <cuev/errors.hpp>
#include <set>

#include "daemon/base/detach.hpp"
#include "daemon/standby/journal.hpp"
#include "proto/domain.hpp"
#include "proto/messages.hpp"
#include "proto/socket_path.hpp"
#include "proto/wire.hpp"

namespace cuev::daemon {
namespace {

// A successor can die before it accepts a standby's connection, and then no socket closes.
constexpr std::chrono::milliseconds kPollInterval{50};

class Standby {
 public:
  explicit Standby(std::string socket) : socket_(std::move(socket)) {}

  std::optional<InheritedFds> run() {
    connect();
    while (!refused_ && (link_ || table_ != 0)) {
      const bool was_connected = static_cast<bool>(link_);
      wait_and_read(kPollInterval);
      if (table_ == 0) continue;
      if (try_to_take_over()) return InheritedFds(std::move(fds_));
      // At once, so that a successor makes nothing that this standby lacks; but not again and again.
      if (!link_ && (is_up_to_date_ || !was_connected)) connect();
    }
    return std::nullopt;
  }

 private:
  void connect() {
    link_ = proto::try_connect(socket_);
    is_up_to_date_ = false;
    lines_ = {};
    arrived_.clear();
    stale_.clear();
    for (const auto& [name, fd] : fds_) stale_.insert(name);
    const proto::Request request{1, proto::StandBy{proto::own_domain(), Journal::kFormat, table_}};
    if (link_) proto::send_some(link_.get(), proto::encode(request));
  }

  // Returns false if nothing came.
  bool wait_and_read(std::chrono::milliseconds most) {
    pollfd wanted{link_.get(), POLLIN, 0};
    if (::poll(&wanted, 1, static_cast<int>(most.count())) <= 0) return false;
    if (!proto::receive_some(link_.get(), lines_, arrived_)) link_.reset();
    while (const auto line = lines_.take_line()) take(proto::ReceivedReply(*line));
    return true;
  }

  void take(const proto::ReceivedReply& reply) {
    if (reply.failed()) {
      // With no id it stands for a descriptor that could not be sent, and so all must be asked for again.
      refused_ = reply.id() != 0;
      link_.reset();
      lines_ = {};
    } else if (const std::uint64_t table = reply.as<proto::StandbyInSync>().table; table != 0) {
      for (const std::string& name : std::exchange(stale_, {})) fds_.erase(name);
      is_up_to_date_ = true;
      if (std::exchange(table_, table) == 0) announce_readiness();
    } else if (const std::string name = reply.as<proto::DescriptorUpdate>().name;
               reply.has_fd() && !arrived_.empty()) {
      stale_.erase(name);
      fds_[name] = std::move(arrived_.front());
      arrived_.pop_front();
    } else {
      fds_.erase(name);
    }
  }

  // Nothing may be read once the lock is taken: a second copy of the file would drop it.
  bool try_to_take_over() {
    const auto journal = [&] { return fds_.at(InheritedFds::kJournal[0]).get(); };
    if (Journal::has_writer(journal())) return false;
    while (wait_and_read({})) {
    }
    return Journal::try_lock(journal());
  }

  std::string socket_;
  support::UniqueFd link_;
  proto::LineBuffer lines_;
  std::deque<support::UniqueFd> arrived_;
  std::map<std::string, support::UniqueFd> fds_;
  std::set<std::string> stale_;
  std::uint64_t table_ = 0;  // known once it has had everything
  bool is_up_to_date_ = false;
  bool refused_ = false;
};

}  // namespace

support::UniqueFd InheritedFds::take(const std::string& name) {
  support::UniqueFd fd = take_if_there(name);
  if (!fd) throw Error("this standby never got the daemon's " + name);
  return fd;
}

std::optional<InheritedFds> stand_by(const std::string& socket) { return Standby(socket).run(); }

}  // namespace cuev::daemon
