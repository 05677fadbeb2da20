#include <cuev/asio.hpp>
#include <thread>

#include <boost/asio/bind_executor.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/strand.hpp>
#include <boost/asio/use_future.hpp>
#if BOOST_VERSION >= 107700
#include <boost/asio/bind_cancellation_slot.hpp>
#endif

#include "tests/harness/fixtures.hpp"

namespace cuev::test {
namespace {

namespace asio = boost::asio;

class AsioTest : public DaemonTest {
 protected:
  SharedEvent event = client.create_counter("event");
  asio::io_context io;
};

TEST_F(AsioTest, HandlerRunsOnItsOwnExecutorAndNeverInsideTheCall) {
  event.record(host);
  const auto strand = asio::make_strand(io);
  int calls = 0;
  async_wait(io.get_executor(), event,
             asio::bind_executor(strand,
                                 [&, move_only = std::make_unique<int>()](const std::exception_ptr& failure) {
                                   EXPECT_EQ(failure, nullptr);
                                   EXPECT_TRUE(strand.running_in_this_thread());
                                   ++calls;
                                 }));
  EXPECT_EQ(calls, 0);
  io.run();
  EXPECT_EQ(calls, 1);
}

TEST_F(AsioTest, PendingWaitsKeepTheContextRunningAndFuturesCarryErrors) {
  auto recorder = fork_process([&] {
    daemon.await_sleepers(1);
    event.record(host);
    std::_Exit(0);
  });
  auto first = async_wait(io.get_executor(), {event, Ticket{1}}, asio::use_future);
  auto second = async_wait(asio::make_strand(io), {event, Ticket{2}}, asio::use_future);
  io.run();
  ASSERT_EQ(second.wait_for(0s), std::future_status::ready);
  EXPECT_NO_THROW(first.get());
  EXPECT_THROW(second.get(), PeerLost);
}

TEST_F(AsioTest, EventThatEndsAndIsReopenedGivesNoFalseSuccess) {
  client.open_event("event", {.recorder = true}).close();
  wait_until("the close", [&] { return daemon.holds() == 1; });
  auto result = async_wait(io.get_executor(), event, asio::use_future);
  const auto recorder = client.open_event("event", {.recorder = true});
  io.poll();
  EXPECT_EQ(result.wait_for(0s), std::future_status::timeout);
  recorder.record(host);
  io.run();
  EXPECT_NO_THROW(result.get());
}

TEST_F(AsioTest, SlotCancelsAWait) {
#if BOOST_VERSION >= 107700
  asio::cancellation_signal signal;
  auto result =
      async_wait(io.get_executor(), event, asio::bind_cancellation_slot(signal.slot(), asio::use_future));
  daemon.await_sleepers(1);
  signal.emit(asio::cancellation_type::total);
  io.run();
  EXPECT_THAT([&] { result.get(); }, fails_with<boost::system::system_error>("cancel"));
  EXPECT_FALSE(signal.slot().has_handler());
  daemon.await_sleepers(0);
#else
  GTEST_SKIP() << "Boost has cancellation slots from 1.77";
#endif
}

TEST_F(AsioTest, ContextMayBeDestroyedWhileItsWaitsArePendingOrFiring) {
  const auto witness = std::make_shared<int>();
  for (Ticket round{1}; round <= Ticket{200}; round = round.next()) {
    auto doomed = std::make_unique<asio::io_context>();
    for (const Ticket ticket : {round, round.next()})
      async_wait(doomed->get_executor(), {event, ticket},
                 [witness](const std::exception_ptr&) { ADD_FAILURE(); });
    event.record(host);
    doomed.reset();
    ASSERT_EQ(witness.use_count(), 1);
  }
}

TEST_F(AsioTest, ExampleRuns) {
  Program example({built("cuev-example-asio")}, {{"CUEV_SOCKET", daemon.socket()}});
  EXPECT_EQ(example.finish(), 0) << example.err();
  EXPECT_EQ(example.out(), "sum 55\nfinished\n");
}

}  // namespace
}  // namespace cuev::test
