// What every measurement is made of. Each runs in forked processes, so that the main one never starts CUDA.
#pragma once

#include <cuev/cuev.hpp>
#include <limits>
#include <vector>

#include "driver/api.hpp"
#include "support/child_process.hpp"
#include "support/shared_memory.hpp"
#include "support/temp_folder.hpp"

namespace cuev::bench {

using namespace std::chrono_literals;
using support::Clock;

inline constexpr double kNotMeasured = std::numeric_limits<double>::quiet_NaN();

// Set by --quick, which only checks that the measurements run.
inline bool quick = false;
inline int samples(int full) { return quick ? 2 : full; }

struct Stats {
  double p50 = kNotMeasured;
  double p99 = kNotMeasured;
  double cpu = kNotMeasured;  // microseconds an operation, over every process that takes part
};

struct Comparison {
  Stats cuev;
  Stats baseline;
};

Stats summarise(std::vector<double> values, double cpu = kNotMeasured);

inline double microseconds(std::chrono::nanoseconds length) { return support::seconds(length) * 1e6; }
double cpu_microseconds(pid_t process = 0);

template <class Call>
double nanoseconds_per_call(int calls, Call call) {
  const auto start = Clock::now();
  for (int i = 0; i < calls; ++i) call();
  return microseconds(Clock::now() - start) * 1000 / calls;
}

inline void require_complete(bool answer) {
  if (!answer) throw Error("a query of a completed record said no");
}

// Starts CUDA.
CUdevice first_gpu();

CUevent create_raw_event(unsigned flags = CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING);

void require_success(support::ChildProcess& process);

// Runs `measure` in a fresh process, and returns its result, which must be plain data.
template <class Measure>
auto in_fresh_process(Measure measure) {
  const support::Shared<decltype(measure())> result;
  support::ChildProcess process([&] {
    *result = measure();
    return 0;
  });
  require_success(process);
  return *result;
}

// A cuevd of the benchmark's own.
class PrivateDaemon {
 public:
  PrivateDaemon();
  PrivateDaemon(const PrivateDaemon&) = delete;
  PrivateDaemon& operator=(const PrivateDaemon&) = delete;
  ~PrivateDaemon();

  [[nodiscard]] Client connect() const { return Client::connect({.socket = folder_ / "socket"}); }
  [[nodiscard]] pid_t pid() const { return process_.pid(); }

 private:
  support::TempFolder folder_;
  support::ChildProcess process_;
};

}  // namespace cuev::bench
