#include "bench/observation.hpp"

#include <array>
#include <csignal>
#include <cstdio>

#include "bench/gated_stream.hpp"

namespace cuev::bench {
namespace {

using driver::cuda;

constexpr const char* kBusyKernel = R"(
.version 7.0
.target sm_50
.address_size 64
.visible .entry busy(.param .u64 nanoseconds) {
  .reg .u64 %now, %end;
  .reg .pred %early;
  ld.param.u64 %end, [nanoseconds];
  mov.u64 %now, %globaltimer;
  add.u64 %end, %end, %now;
again:
  mov.u64 %now, %globaltimer;
  setp.lt.u64 %early, %now, %end;
  @%early bra again;
  ret;
}
)";

double time_records(const SharedEvent& event, int calls) {
  return nanoseconds_per_call(quick ? 10 : calls, [&] { event.record(host); });
}

}  // namespace

Comparison measure_watched_record() {
  const PrivateDaemon daemon;
  const Client client = daemon.connect();
  const auto event = client.create_counter();
  support::ChildProcess top([&]() -> int {
    if (std::freopen("/dev/null", "w", stdout) == nullptr) return 1;
    support::exec(
        {support::beside_this_program("cuevctl"), "top", "--interval", "0.01", "--socket", client.socket()});
  });
  std::vector<double> watched;
  std::vector<double> alone;
  for (int i = 0; i < samples(20); ++i) {
    top.signal(SIGCONT);
    watched.push_back(time_records(event, 2'000'000));
    top.signal(SIGSTOP);
    alone.push_back(time_records(event, 2'000'000));
  }
  if (top.wait(support::Deadline(0s))) throw Error("cuevctl top has ended");
  return {summarise(watched), summarise(alone)};
}

Comparison measure_traced_record() {
  const PrivateDaemon daemon;
  const support::TempFolder folder;
  const auto measure = [&](const std::string& trace) {
    return in_fresh_process([&] {
      ::setenv("CUEV_TRACE", trace.c_str(), 1);
      const auto event = daemon.connect().create_counter();
      std::vector<double> times;
      std::generate_n(std::back_inserter(times), samples(100), [&] { return time_records(event, 500); });
      return summarise(times);
    });
  };
  return {measure(folder.path()), measure("")};
}

Timing measure_timing() {
  const PrivateDaemon daemon;
  return in_fresh_process([&] {
    const GatedStream stream;
    const auto timed = daemon.connect().create_counter({}, {.timing = true});
    const auto plain = daemon.connect().create_counter();
    const Event start({.timing = true});
    const Event end({.timing = true});
    CUmodule module = nullptr;
    CUfunction busy = nullptr;
    cuda().module_load(&module, kBusyKernel);
    cuda().module_get_function(&busy, module, "busy");

    std::vector<double> errors;
    std::array<std::vector<double>, 2> records;
    for (int i = -1; i < samples(200); ++i) {
      std::uint64_t length =
          std::array{100'000U, 1'000'000U, 5'000'000U}.at(static_cast<std::size_t>(i + 1) % 3);
      void* parameter = &length;
      if (i >= 0) stream.hold();  // so that the thread's own pace is not measured; but not for a first launch
      const Ticket before = timed.record(stream.get());
      start.record(stream.get());
      cuda().launch_kernel(busy, 1, 1, 1, 1, 1, 1, 0, stream.get(), &parameter, nullptr);
      end.record(stream.get());
      const Ticket after = timed.record(stream.get());
      if (i >= 0) stream.release();
      timed.synchronize(after, {}, WaitPolicy::spin);
      end.synchronize();
      if (i >= 0)
        errors.push_back(1000 * std::abs((timed.elapsed_time(before, after) - (end - start)).count()));
      for (const SharedEvent* event : {&timed, &plain}) {
        const double time = nanoseconds_per_call(
            10, [&] { event->synchronize(event->record(stream.get()), {}, WaitPolicy::spin); });
        if (i >= 0) records.at(event == &timed ? 0 : 1).push_back(time / 1000);
      }
    }
    return Timing{summarise(errors), {summarise(records[0]), summarise(records[1])}};
  });
}

}  // namespace cuev::bench
