#include <sys/socket.h>

#include <array>
#include <future>

#include "client/connection/fork_aware_handle.hpp"
#include "client/connection/request_socket.hpp"
#include "client/connection/session_list.hpp"
#include "tests/harness/fixtures.hpp"

namespace cuev::test {
namespace {

// The test plays the daemon.
class RequestSocketTest : public testing::Test {
 protected:
  RequestSocketTest() {
    std::array<int, 2> ends{};
    EXPECT_EQ(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()), 0);
    requests.emplace(support::UniqueFd(ends[0]));
    far_end.reset(ends[1]);
  }

  // The token that it is answered with.
  std::optional<std::uint64_t> share(std::chrono::nanoseconds timeout = kLongTimeout) {
    const auto response = requests->call(proto::Share{5}, support::Deadline(timeout));
    return response ? std::optional(response->reply.as<proto::TokenIssued>().token) : std::nullopt;
  }

  std::string next_request() {
    std::optional<std::string> line;
    std::deque<support::UniqueFd> fds;
    wait_until("a request", [&] {
      return proto::receive_some(far_end.get(), lines_, fds) && (line = lines_.take_line());
    });
    return *line;
  }

  void answer(const std::string& line) const { proto::send_some(far_end.get(), line + '\n'); }

  std::optional<detail::RequestSocket> requests;
  support::UniqueFd far_end;

 private:
  proto::LineBuffer lines_;
};

TEST_F(RequestSocketTest, RepliesFindTheirCallersInAnyOrder) {
  auto first = std::async(std::launch::async, [&] { return share(); });
  next_request();
  auto second = std::async(std::launch::async, [&] { return share(); });
  next_request();
  answer(R"({"v":1,"id":2,"token":20})");
  EXPECT_EQ(second.get(), 20);
  answer(R"({"v":1,"id":1,"token":10})");
  EXPECT_EQ(first.get(), 10);
}

TEST_F(RequestSocketTest, ARequestThatTimesOutIsCancelledAndItsLateReplyDropped) {
  EXPECT_EQ(share(0s), std::nullopt);
  next_request();
  EXPECT_THAT(next_request(),
              testing::AllOf(testing::HasSubstr(R"("cancel":true)"), testing::HasSubstr(R"("hold":1)")));
  answer(R"({"v":1,"id":1,"token":10})");
  answer(R"({"v":1,"id":2,"token":20})");
  EXPECT_EQ(share(), 20);
}

TEST_F(RequestSocketTest, AnErrorKeepsItsTypeAndAHangUpIsDaemonLost) {
  answer(R"({"v":1,"id":1,"error":"not_found","message":"no such thing"})");
  EXPECT_THAT([&] { share(); }, fails_with<NotFound>("no such thing"));
  far_end.reset();
  EXPECT_TRUE(requests->has_hung_up());
  EXPECT_THROW(share(), DaemonLost);
}

struct FakeOpening {
  static std::shared_ptr<FakeOpening> make(int number) {
    return std::make_shared<FakeOpening>(FakeOpening{number});
  }
  [[nodiscard]] int reopen(Timeout /*timeout*/) const { return number + 1; }
  [[nodiscard]] bool closed() const { return closes + inherited_closes > 0; }
  void close() { ++closes; }
  void close_inherited() { ++inherited_closes; }

  int number = 0;
  int closes = 0;
  int inherited_closes = 0;
};

TEST(ForkAwareHandleTest, AChildReopensOnceAndNeverClosesItsParentsOpening) {
  const auto parents = FakeOpening::make(1);
  detail::ForkAwareHandle handle(parents);
  in_process([&] {
    EXPECT_EQ(handle.if_ours(), nullptr);
    const FakeOpening& own = handle.usable();
    EXPECT_EQ(own.number, 2);
    EXPECT_EQ(&handle.usable(), &own);
    handle.close();
    EXPECT_EQ(own.closes, 1);
    EXPECT_EQ(parents->closes, 0);
    EXPECT_EQ(parents->inherited_closes, 1);
  });
  EXPECT_EQ(&handle.usable(), parents.get());
}

using SessionTest = DaemonTest;

TEST_F(SessionTest, IsSharedWithItsServicesAndIsForgottenOnceTheDaemonHasGone) {
  struct Service {
    explicit Service(detail::Session& /*session*/) {}
  };
  auto& sessions = detail::SessionList::get();
  const auto session = sessions.connect({daemon.socket(), kLongTimeout});
  EXPECT_EQ(sessions.connect({daemon.socket(), kLongTimeout}), session);
  EXPECT_EQ(&session->service<Service>(), &session->service<Service>());
  in_process([] { EXPECT_THAT(detail::SessionList::get().all(), testing::IsEmpty()); });
  daemon.kill();
  wait_until("the session's end", [&] { return std::ranges::count(sessions.all(), session) == 0; });
  EXPECT_TRUE(session->lost());
}

}  // namespace
}  // namespace cuev::test
