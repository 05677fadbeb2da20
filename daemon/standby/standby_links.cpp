#include "daemon/standby/standby_links.hpp"

#include <linux/sockios.h>
#include <sys/ioctl.h>

#include <algorithm>

namespace cuev::daemon {
namespace {

Response descriptor_update(const std::string& name, SharedFd fd) {
  return {{.answer = proto::DescriptorUpdate{name}}, std::move(fd)};
}

}  // namespace

bool StandbyLinks::has_unsent() const {
  return std::ranges::any_of(links_, [](const Link& link) { return link.connection->has_unsent(); });
}

bool StandbyLinks::covers(const std::string& domain) const {
  return std::ranges::count(links_, domain, &Link::domain) != 0;
}

void StandbyLinks::add(Connection::Socket socket, std::string domain, std::uint64_t table,
                       const std::set<std::string>& names,
                       const std::function<SharedFd(const std::string&)>& fd_for) {
  const auto link = links_.insert(links_.end(), {nullptr, std::move(domain)});
  link->connection = std::make_shared<Connection>(
      std::move(socket), [](const proto::Request& /*request*/) {}, [this, link] { links_.erase(link); });
  link->connection->start();
  for (const std::string& name : names) link->connection->send(descriptor_update(name, fd_for(name)));
  link->connection->send({{.answer = proto::StandbyInSync{table}}});
}

void StandbyLinks::send(const std::string& name, const SharedFd& fd) {
  for (const Link& link : links_) link.connection->send(descriptor_update(name, fd));
}

void StandbyLinks::drop_those_behind(Clock::time_point now) {
  links_.remove_if([&](Link& link) {
    int unread = 0;
    ::ioctl(link.connection->fd(), SIOCOUTQ, &unread);
    if (unread == 0) link.caught_up = now;
    if (now - link.caught_up < kLongestLag) return false;
    link.connection->close();
    return true;
  });
}

void StandbyLinks::close() {
  for (const Link& link : links_) link.connection->close();
  links_.clear();
}

}  // namespace cuev::daemon
