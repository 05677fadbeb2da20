#include "bench/event_loops.hpp"

#include <poll.h>
#include <sched.h>

#include <array>
#include <thread>

#include "bench/gated_stream.hpp"
#include "bench/pipe.hpp"

namespace cuev::bench {
namespace {

// Long enough for every thread of the waiter to be asleep.
constexpr auto kRest = 200us;

class PendingWaits {
 public:
  PendingWaits(const Client& client, std::size_t count) {
    for (std::size_t i = 0; i < count; ++i) {
      subscriptions_.push_back(Waitable(events.emplace_back(client.create_counter())).on_ready([] {}));
    }
  }

  std::vector<SharedEvent> events;

 private:
  std::vector<Subscription> subscriptions_;
};

void keep_to_this_core() {
  cpu_set_t one{};
  CPU_SET(static_cast<std::size_t>(::sched_getcpu()), &one);
  ::sched_setaffinity(0, sizeof one, &one);
}

Clock::time_point time_of_waking(int fd) {
  pollfd wanted{fd, POLLIN, 0};
  if (::poll(&wanted, 1, 60'000) != 1) throw Error("a descriptor never became readable");
  return Clock::now();
}

void keep_records_pending(const std::vector<SharedEvent>& events, const std::atomic<bool>& over) {
  const std::array<GatedStream, 4> streams;  // one stream takes only about a thousand operations
  for (const auto& stream : streams) stream.hold();
  for (std::size_t i = 0; i < events.size(); ++i) events[i].record(streams.at(i % streams.size()).get());
  while (!over) std::this_thread::sleep_for(10ms);
  for (const auto& stream : streams) stream.release();
}

}  // namespace

Comparison measure_wake_up(std::size_t others, bool on_one_core) {
  const PrivateDaemon daemon;
  return in_fresh_process([&] {
    if (on_one_core) keep_to_this_core();
    const Client client = daemon.connect();
    const auto event = client.create_counter();
    const Pipe signal;
    const Pipe report;
    const auto rounds = static_cast<std::uint64_t>(samples(2000));
    support::ChildProcess waiter([&] {
      const PendingWaits pending(client, others);
      Pollable pollable(event);
      report.write(Clock::now());
      for (std::uint64_t round = 1; round <= rounds; ++round) {
        pollable.reset({event, Ticket{round}});
        report.write(time_of_waking(pollable.fd()));
        report.write(time_of_waking(signal.read_end()));
        static_cast<void>(signal.read<char>());
      }
      return 0;
    });
    const auto time = [&](const auto& wake) {
      std::this_thread::sleep_for(kRest);
      const auto start = Clock::now();
      wake();
      return microseconds(report.read<Clock::time_point>() - start);
    };
    static_cast<void>(report.read<Clock::time_point>());
    std::vector<double> ours;
    std::vector<double> theirs;
    for (std::uint64_t round = 1; round <= rounds; ++round) {
      ours.push_back(time([&] { event.record(host); }));
      theirs.push_back(time([&] { signal.write('x'); }));
    }
    require_success(waiter);
    return Comparison{summarise(ours), summarise(theirs)};
  });
}

Comparison measure_pending_waits(bool on_gpu) {
  const PrivateDaemon daemon;
  return in_fresh_process([&] {
    const PendingWaits pending(daemon.connect(), 1000);
    const support::Shared<std::atomic<bool>> over;
    std::optional<support::ChildProcess> recorder;
    if (on_gpu) {
      recorder.emplace([&] {
        keep_records_pending(pending.events, *over);
        return 0;
      });
      while (pending.events.back().issued() == Ticket{0} && !recorder->wait(support::Deadline(100ms))) {
      }
    }
    std::vector<double> percents;
    for (int i = 0; i < samples(4); ++i) {
      const auto start = Clock::now();
      const double cpu_at_start = cpu_microseconds();
      std::this_thread::sleep_for(quick ? 10ms : 1s);
      percents.push_back(100 * (cpu_microseconds() - cpu_at_start) / microseconds(Clock::now() - start));
    }
    *over = true;
    if (recorder) require_success(*recorder);
    return Comparison{summarise(percents), {}};
  });
}

}  // namespace cuev::bench
