#include "bench/waits.hpp"

#include <csignal>
#include <thread>

#include "bench/gated_stream.hpp"

namespace cuev::bench {
namespace {

using driver::cuda;

// With the timer slack and the wake-up, 1 ms.
constexpr auto kLongestTimelyNap = 900us;

struct WaitTally {
  std::vector<double> percents;
  std::vector<double> lateness;

  template <class Wait>
  void add(const GatedStream& stream, std::chrono::nanoseconds length, Wait wait) {
    Clock::time_point released;
    std::thread releaser([&] {
      std::this_thread::sleep_for(length);
      released = Clock::now();
      stream.release();
    });
    const auto start = Clock::now();
    const double cpu_at_start = cpu_microseconds();
    wait();
    const auto woke = Clock::now();
    percents.push_back(100 * (cpu_microseconds() - cpu_at_start) / microseconds(woke - start));
    releaser.join();
    lateness.push_back(microseconds(woke - released));
  }
};

template <class Query>
void time_queries(std::vector<double>& times, Query query) {
  times.push_back(nanoseconds_per_call(10'000, [&] { require_complete(query()); }));
}

}  // namespace

LongWait measure_long_wait() {
  const PrivateDaemon daemon;
  return in_fresh_process([&] {
    const GatedStream stream;
    const auto event = daemon.connect().create_event();
    CUevent raw = create_raw_event();
    WaitTally ours;
    WaitTally theirs;
    WaitTally naps;
    for (int i = 0; i < samples(16); ++i) {
      // The extra spreads the ends over a whole nap.
      const auto length = (quick ? 10ms : 500ms) + i * 63us;
      stream.hold();
      event.record(stream.get());
      ours.add(stream, length, [&] { event.synchronize(); });
      if (i % 4 != 0) continue;
      stream.hold();
      cuda().event_record(raw, stream.get());
      theirs.add(stream, length, [&] { cuda().event_synchronize(raw); });
      naps.add(stream, length, [&, before = stream.releases()] {
        while (stream.releases() == before) std::this_thread::sleep_for(kLongestTimelyNap);
      });
    }
    return LongWait{{summarise(ours.percents), summarise(theirs.percents)},
                    {summarise(ours.lateness), summarise(theirs.lateness)},
                    summarise(naps.percents)};
  });
}

Comparison measure_query(bool on_gpu) {
  const PrivateDaemon daemon;
  return in_fresh_process([&] {
    const auto event = on_gpu ? daemon.connect().create_event() : daemon.connect().create_counter();
    std::optional<driver::WorkStream> stream;
    CUevent raw = nullptr;
    if (on_gpu) {
      stream.emplace(first_gpu());
      raw = create_raw_event();
      cuda().event_record(raw, stream->get());
      event.record(stream->get());
      stream->synchronize();
    } else {
      event.record(host);
    }
    const support::Shared<std::atomic<std::uint64_t>> shared;
    const auto& word = *shared;
    std::vector<double> ours;
    std::vector<double> theirs;
    for (int i = 0; i < samples(200); ++i) {
      time_queries(ours, [&] { return event.query(Ticket{1}); });
      time_queries(theirs,
                   [&] { return on_gpu ? cuda().event_query.unchecked(raw) == CUDA_SUCCESS : word == 0; });
    }
    return Comparison{summarise(ours), summarise(theirs)};
  });
}

Comparison measure_kill(bool on_gpu) {
  const PrivateDaemon daemon;
  const auto client = daemon.connect();
  std::vector<double> times;
  for (int i = 0; i < samples(on_gpu ? 5 : 100); ++i) {
    const auto event = on_gpu ? client.create_event() : client.create_counter();
    const support::ChildProcess recorder([&]() -> int {
      std::optional<GatedStream> stream;
      if (on_gpu) stream.emplace().hold();
      if (stream) event.record(stream->get());
      if (!stream) event.record(host);
      for (;;) ::pause();
    });
    for (const support::Deadline deadline(1min); event.issued() == Ticket{0} && !deadline.passed();) {
      std::this_thread::sleep_for(1ms);
    }
    std::this_thread::sleep_for(1ms);
    const auto killed = Clock::now();
    recorder.signal(SIGKILL);
    try {
      event.synchronize(Ticket{on_gpu ? 1U : 2U}, 10s);
      throw Error("a killed recorder's ticket completed");
    } catch (const PeerLost&) {
      times.push_back(microseconds(Clock::now() - killed) / 1000);
    }
  }
  return {summarise(times), {}};
}

}  // namespace cuev::bench
