// One thread serves a channel from another process, an event, and a timer, as Asio coroutines. Needs no GPU.
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <cuev/asio.hpp>
#include <cuev/cuev.hpp>
#include <iostream>

#include <boost/asio/co_spawn.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/use_awaitable.hpp>

namespace {

namespace asio = boost::asio;
using namespace std::chrono_literals;

void produce(const cuev::Channel& channel, const cuev::SharedEvent& finished) {
  auto producer = channel.producer();
  for (int number = 1; number <= 10; ++number) {
    auto slot = producer.acquire(cuev::host);
    std::memcpy(slot.data(), &number, sizeof number);
    slot.publish(cuev::host, sizeof number);
  }
  producer.close();
  finished.record(cuev::host);
}

asio::awaitable<void> consume(asio::any_io_executor executor, cuev::Consumer consumer,
                              cuev::SharedEvent finished) {
  int sum = 0;
  try {
    for (;;) {
      co_await cuev::async_wait(executor, consumer, asio::use_awaitable);
      while (const auto message = consumer.try_receive(cuev::host))
        sum += *static_cast<const int*>(message->data());
    }
  } catch (const cuev::EndOfStream&) {
    std::cout << "sum " << sum << '\n';
  }
  const cuev::Waitable first(finished, cuev::Ticket{1});
  co_await cuev::async_wait(executor, first, asio::use_awaitable);  // throws PeerLost if the producer died
  std::cout << "finished\n";
}

void serve(const cuev::Channel& channel, cuev::SharedEvent finished) {
  asio::io_context io;
  asio::steady_timer watchdog(io, 60s);
  watchdog.async_wait([](const boost::system::error_code& cancelled) {
    if (!cancelled) throw std::runtime_error("the producer is too slow");
  });
  asio::co_spawn(io, consume(io.get_executor(), channel.consumer(), std::move(finished)),
                 [&](const std::exception_ptr& failure) {
                   watchdog.cancel();
                   if (failure) std::rethrow_exception(failure);
                 });
  io.run();
}

}  // namespace

int main() {
  try {
    const auto client = cuev::Client::connect();
    const auto channel = client.create_channel({}, sizeof(int), cuev::host);
    auto finished = client.create_counter();
    const pid_t child = ::fork();
    if (child < 0) throw std::runtime_error("cannot fork");
    if (child == 0) {
      produce(channel, finished);
      return 0;
    }
    serve(channel, std::move(finished));
    ::waitpid(child, nullptr, 0);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
