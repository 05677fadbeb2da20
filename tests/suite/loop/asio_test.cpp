#include <cuev/asio.hpp>
#include <thread>

#include <boost/asio/bind_executor.hpp>
#include <boost/asio/co_spawn.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/io_context_strand.hpp>
#include <boost/asio/strand.hpp>
#include <boost/asio/use_awaitable.hpp>
#include <boost/asio/use_future.hpp>
#if BOOST_VERSION >= 107700
#include <boost/asio/bind_cancellation_slot.hpp>
#endif
#if BOOST_VERSION >= 108000
#include <boost/asio/as_tuple.hpp>
#include <boost/asio/deferred.hpp>
#endif
#if BOOST_VERSION >= 108600
#include <boost/asio/cancel_after.hpp>
#include <boost/asio/cancel_at.hpp>
#include <boost/asio/steady_timer.hpp>
#endif

#include "tests/harness/fixtures.hpp"

namespace cuev::test {
namespace {

namespace asio = boost::asio;

#if BOOST_VERSION >= 107700
auto is_aborted() { return fails_with<boost::system::system_error>("cancel"); }
#endif

class AsioTest : public DaemonTest {
 protected:
  template <class Strand>
  void expect_completion_on(const Strand& strand, asio::io_context& its_context) {
    int calls = 0;
    async_wait(io.get_executor(), event, asio::bind_executor(strand, [&](const std::exception_ptr& failure) {
                 EXPECT_EQ(failure, nullptr);
                 EXPECT_TRUE(strand.running_in_this_thread());
                 ++calls;
               }));
    its_context.poll();
    EXPECT_FALSE(its_context.stopped());
    event.record(host);
    io.run();
    EXPECT_EQ(calls, 0);
    its_context.run();
    EXPECT_EQ(calls, 1);
  }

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

TEST_F(AsioTest, StrandOfAnotherContextIsKeptRunningForItsHandler) {
  asio::io_context other;
  expect_completion_on(asio::make_strand(asio::any_io_executor(other.get_executor())), other);
}

TEST_F(AsioTest, SoIsAStrandOfTheOlderKind) {
  asio::io_context other;
  expect_completion_on(asio::io_context::strand(other), other);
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
  wait_until("the close", [&] { return daemon.openings() == 1; });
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
  EXPECT_THAT([&] { result.get(); }, is_aborted());
  daemon.await_sleepers(0);
  signal.emit(asio::cancellation_type::total);  // too late to matter
#else
  GTEST_SKIP() << "Boost has cancellation slots from 1.77";
#endif
}

TEST_F(AsioTest, SlotServesTheNextWaitBeforeTheCancelledOneHasEnded) {
#if BOOST_VERSION >= 107700
  asio::cancellation_signal signal;
  auto token = asio::bind_cancellation_slot(signal.slot(), asio::use_future);
  auto first = async_wait(io.get_executor(), event, token);
  signal.emit(asio::cancellation_type::terminal);
  auto second = async_wait(io.get_executor(), event, token);
  io.poll();
  ASSERT_EQ(first.wait_for(0s), std::future_status::ready);
  ASSERT_EQ(second.wait_for(0s), std::future_status::timeout);
  signal.emit(asio::cancellation_type::terminal);
  io.poll();
  ASSERT_EQ(second.wait_for(0s), std::future_status::ready);
  EXPECT_THAT([&] { second.get(); }, is_aborted());
#else
  GTEST_SKIP() << "Boost has cancellation slots from 1.77";
#endif
}

asio::awaitable<void> await_it(asio::any_io_executor executor, Waitable waitable) {
  co_await async_wait(executor, waitable, asio::use_awaitable);
}

TEST_F(AsioTest, CoroutineGetsATicketsErrorAsAnException) {
  auto result = asio::co_spawn(io, await_it(io.get_executor(), event), asio::use_future);
  io.poll();
  client.open_event("event", {.recorder = true}).close();
  io.run();
  EXPECT_THROW(result.get(), Closed);
}

TEST_F(AsioTest, CancellingACoroutineEndsItsWait) {
#if BOOST_VERSION >= 107700
  asio::cancellation_signal signal;
  auto result = asio::co_spawn(io, await_it(io.get_executor(), event),
                               asio::bind_cancellation_slot(signal.slot(), asio::use_future));
  io.poll();
  daemon.await_sleepers(1);
  signal.emit(asio::cancellation_type::terminal);
  io.run();
  EXPECT_THAT([&] { result.get(); }, is_aborted());
#else
  GTEST_SKIP() << "Boost has cancellation slots from 1.77";
#endif
}

TEST_F(AsioTest, DeferredWaitStartsWhenCalledAndATupleCarriesItsError) {
#if BOOST_VERSION >= 108000
  auto wait = async_wait(io.get_executor(), {event, Ticket{1}}, asio::as_tuple(asio::deferred));
  io.poll();
  ASSERT_TRUE(io.stopped());
  io.restart();
  asio::cancellation_signal signal;
  std::exception_ptr failure;
  const auto keep = [&](std::tuple<std::exception_ptr> result) { std::tie(failure) = std::move(result); };
  std::move(wait)(asio::bind_cancellation_slot(signal.slot(), keep));
  signal.emit(asio::cancellation_type::partial);
  io.run();
  ASSERT_NE(failure, nullptr);
  EXPECT_THAT([&] { std::rethrow_exception(failure); }, is_aborted());
#else
  GTEST_SKIP() << "Boost has deferred and as_tuple from 1.80";
#endif
}

TEST_F(AsioTest, TimeLimitEndsAWait) {
#if BOOST_VERSION >= 108600
  const auto executor = io.get_executor();
  asio::steady_timer timer(io);
  std::array results{
      async_wait(executor, event, asio::cancel_after(1ms, asio::use_future)),
      async_wait(executor, event, asio::cancel_after(timer, 1ms, asio::use_future)),
      async_wait(asio::make_strand(io), event, asio::cancel_after(1ms))(asio::use_future),
      async_wait(executor, event, asio::deferred)(asio::cancel_after(1ms, asio::use_future)),
      async_wait(executor, event, asio::cancel_at(std::chrono::steady_clock::now(), asio::use_future))};
  io.run();
  for (auto& result : results) EXPECT_THAT([&] { result.get(); }, is_aborted());
  daemon.await_sleepers(0);
#else
  GTEST_SKIP() << "Boost has cancel_after and cancel_at from 1.86";
#endif
}

TEST_F(AsioTest, TimeLimitGoesWithItsWaitOrItsContext) {
#if BOOST_VERSION >= 108600
  auto result = async_wait(io.get_executor(), event, asio::cancel_after(24h, asio::use_future));
  const auto witness = std::make_shared<int>();
  {
    asio::io_context doomed;
    async_wait(doomed.get_executor(), event,
               asio::cancel_after(24h, [witness](const std::exception_ptr&) { ADD_FAILURE(); }));
  }
  EXPECT_EQ(witness.use_count(), 1);
  event.record(host);
  io.run();
  EXPECT_NO_THROW(result.get());
#else
  GTEST_SKIP() << "Boost has cancel_after from 1.86";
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
