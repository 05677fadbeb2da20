#include "daemon/server/replicator.hpp"

#include "daemon/server/server_records.hpp"
#include "tests/harness/processes.hpp"

namespace cuev::daemon {
namespace {

// Standbys of other releases read these very keys.
TEST(ServerRecordsTest, KeysAreFixed) {
  const auto layout = nlohmann::json::parse(R"({"events":1,"seats":2,"clients":3,"has_gates":true})");
  EXPECT_EQ(layout.get<proto::Layout>().holders, 2);
  EXPECT_EQ(nlohmann::json(layout.get<proto::Layout>()), layout);
  EXPECT_EQ(nlohmann::json(PeerRecord{}).dump(),
            R"({"has_fd":false,"last_request":0,"locked":false,"unanswered":[],"unsent":[]})");
}

class ReplicatorTest : public testing::Test {
 protected:
  ReplicatorTest() {
    std::array<int, 2> ends{};
    EXPECT_EQ(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()), 0);
    client_end.reset(ends[0]);
    peers.by_id[1] = {.connection = std::make_shared<Connection>(socket_from(io, support::UniqueFd(ends[1])),
                                                                 nullptr, nullptr),
                      .greeted = true};
  }

  [[nodiscard]] bool client_has_a_reply() const {
    char byte = 0;
    return ::recv(client_end.get(), &byte, 1, MSG_DONTWAIT | MSG_PEEK) == 1;
  }

  boost::asio::io_context io;
  TableAllocator table{1, 1};
  DriverFiles files;
  RequestHandler handler{io, table, files, 1, nullptr};
  Acceptor acceptor{io, nullptr};
  Peers peers;
  Replicator replicator{table, handler, peers, acceptor};
  support::UniqueFd client_end;
};

TEST_F(ReplicatorTest, WithNoJournalAReplyGoesAtOnce) {
  replicator.send(1, {{.id = 1}});
  EXPECT_TRUE(client_has_a_reply());
}

TEST_F(ReplicatorTest, WithAJournalAReplyWaitsForTheCommit) {
  replicator.require_journal();
  replicator.send(1, {{.id = 1}});
  EXPECT_FALSE(client_has_a_reply());
  replicator.commit();
  EXPECT_TRUE(client_has_a_reply());
}

}  // namespace
}  // namespace cuev::daemon
