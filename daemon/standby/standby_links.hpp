#pragma once

#include <list>
#include <set>

#include "daemon/socket/connection.hpp"

namespace cuev::daemon {

// The daemon's ends of its sockets to its standbys (daemon/standby/standby.hpp). Each is sent a
// `DescriptorUpdate` for every descriptor, then `StandbyInSync`, and from then on the changes.
class StandbyLinks {
 public:
  static constexpr std::chrono::seconds kLongestLag{2};

  [[nodiscard]] bool has_unsent() const;
  [[nodiscard]] bool covers(const std::string& domain) const;

  // Asks for one descriptor at a time, since there may be no room for a copy of each.
  void add(Connection::Socket socket, std::string domain, std::uint64_t table,
           const std::set<std::string>& names, const std::function<SharedFd(const std::string&)>& fd_for);

  // With a null descriptor, they close theirs.
  void send(const std::string& name, const SharedFd& fd);

  // What lies unread in a stopped standby's socket cannot be freed. It connects again once it runs.
  void drop_those_behind(Clock::time_point now);

  void close();

 private:
  struct Link {
    std::shared_ptr<Connection> connection;
    std::string domain;
    Clock::time_point caught_up = Clock::now();
  };

  std::list<Link> links_;
};

}  // namespace cuev::daemon
