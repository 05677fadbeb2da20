#include "daemon/requests/request_handler.hpp"

#include "tests/harness/fixtures.hpp"

namespace cuev::test {
namespace {

const Environment kFirstGpuStuck{{"CUEV_SIM_STUCK", "0"}};

TEST(SimulatedStuckDriverTest, CountersOtherGpusAndCrashHandlingCarryOn) {
  Daemon daemon({}, kFirstGpuStuck);
  const auto client = daemon.connect();
  const auto hasty = Client::connect({.socket = daemon.socket(), .timeout = 200ms});
  const Device stuck = Device::ordinal(0);
  EXPECT_THAT([&] { return hasty.create_event({}, stuck); },
              fails_with<TimeoutError>("driver", stuck.uuid()));

  for (const SharedEvent& event :
       std::array{client.create_counter(), client.create_event({}, Device::ordinal(1))}) {
    auto recorder = fork_process([&] {
      const TestStream stream(1);
      stream.record(event);
      wait_to_be_killed();
    });
    event.synchronize(kLongTimeout);
    recorder.kill();
    EXPECT_THROW(event.synchronize(Ticket{2}, kLongTimeout), PeerLost);
  }
  EXPECT_EQ(daemon.stop(), 1);
  EXPECT_THAT(daemon.program().err(), testing::HasSubstr("has not returned"));
  EXPECT_THAT(driver::files_of(daemon.pid()), testing::IsEmpty());
}

TEST(SimulatedStuckDriverTest, RequestsThatWaitForItFailInTheEndWithTheCause) {
  in_process([gpu = Device::ordinal(0).uuid()] {
    test::apply(kFirstGpuStuck);
    boost::asio::io_context io;
    daemon::TableAllocator table(1, 1);
    daemon::DriverFiles files;
    std::vector<proto::Reply> replies;
    daemon::RequestHandler handler(io, table, files, 1,
                                   [&](daemon::ClientId /*client*/, const daemon::Response& response) {
                                     replies.push_back(response.reply);
                                   });
    handler.add_client(1, {});
    handler.handle(1, {1, proto::Create{.kind = proto::Kind::ipc, .gpu = gpu}});
    handler.tick(support::Clock::now());
    EXPECT_THAT(replies, testing::IsEmpty());
    wait_until("the failure", [&] {
      handler.tick(support::Clock::now() + daemon::GpuDispatcher::kStuckAfter);
      return !replies.empty();
    });
    EXPECT_THAT([&] { std::get<proto::Failure>(replies[0].answer).rethrow(); },
                fails_with<CudaError>(gpu, "has not returned", "counters"));
    ::_exit(testing::Test::HasFailure() ? 1 : 0);  // the worker can never be joined
  });
}

}  // namespace
}  // namespace cuev::test
