#include <poll.h>

#include <csignal>

#include "proto/socket_path.hpp"
#include "tests/harness/fixtures.hpp"

namespace cuev::test {
namespace {

class NotifySocket {
 public:
  explicit NotifySocket(const std::string& path) {
    sockaddr_un address = proto::socket_address(path);
    if (path.front() == '@') address.sun_path[0] = '\0';
    const auto length = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + path.size());
    EXPECT_EQ(::bind(socket_.get(), reinterpret_cast<const sockaddr*>(&address), length), 0);
  }

  [[nodiscard]] std::string receive() const {
    pollfd wanted{socket_.get(), POLLIN, 0};
    ::poll(&wanted, 1, std::chrono::milliseconds(kLongTimeout).count());
    std::array<char, 256> text{};
    ::recv(socket_.get(), text.data(), text.size() - 1, MSG_DONTWAIT);
    return text.data();
  }

 private:
  support::UniqueFd socket_{::socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0)};
};

TEST(SystemdTest, NotifiesOnceItListensAndWhenItStops) {
  const TempFolder folder;
  for (const std::string& path : {folder / "notify", "@" + folder.path().native()}) {
    const NotifySocket notify(path);
    Program daemon({built("cuevd"), "--socket", folder / "socket"}, {{"NOTIFY_SOCKET", path}});
    EXPECT_EQ(notify.receive(), "READY=1");
    EXPECT_EQ(listener_of(folder / "socket"), daemon.process().pid());
    daemon.process().signal(SIGTERM);
    EXPECT_EQ(notify.receive(), "STOPPING=1");
    EXPECT_EQ(daemon.finish(), 0);
  }
}

TEST(SystemdTest, ServesAnActivatedSocketAndLeavesItToSystemd) {
  if (Program({"systemd-socket-activate", "--version"}).finish() != 0)
    GTEST_SKIP() << "systemd is not installed";
  const TempFolder folder;
  const NotifySocket notify(folder / "notify");
  Program activator({"systemd-socket-activate", "--listen", folder / "socket", "--setenv",
                     "NOTIFY_SOCKET=" + folder / "notify", built("cuevd")});
  const auto client = Client::connect({.socket = folder / "socket", .timeout = kLongTimeout});
  EXPECT_EQ(notify.receive(), "READY=1");
  EXPECT_EQ(client.create_counter("event").record(host), Ticket{1});

  activator.process().signal(SIGTERM);
  EXPECT_EQ(activator.finish(), 0) << activator.err();
  EXPECT_TRUE(std::filesystem::is_socket(folder / "socket"));
  EXPECT_FALSE(std::filesystem::exists(folder / "socket.lock"));
}

}  // namespace
}  // namespace cuev::test
