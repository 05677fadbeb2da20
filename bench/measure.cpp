#include "bench/measure.hpp"

#include <algorithm>
#include <cmath>
#include <csignal>

#include "driver/files.hpp"

namespace cuev::bench {

Stats summarise(std::vector<double> values, double cpu) {
  std::sort(values.begin(), values.end());
  const auto nearest_rank = [&](double fraction) {
    return values.at(static_cast<std::size_t>(std::ceil(fraction * static_cast<double>(values.size()))) - 1);
  };
  return {nearest_rank(0.5), nearest_rank(0.99), cpu};
}

double cpu_microseconds(pid_t process) {
  clockid_t clock = CLOCK_PROCESS_CPUTIME_ID;
  if (process != 0) ::clock_getcpuclockid(process, &clock);
  timespec time{};
  ::clock_gettime(clock, &time);
  return microseconds(std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec));
}

CUevent create_raw_event(unsigned flags) {
  CUevent event = nullptr;
  driver::cuda().event_create(&event, flags);
  return event;
}

CUdevice first_gpu() {
  driver::start();
  return 0;
}

void require_success(support::ChildProcess& process) {
  const auto result = process.wait(support::Deadline(2min));
  process.kill();
  driver::remove_files_of(process.pid());  // of the baselines' raw events
  if (result != 0) throw Error("a measuring process failed or hung");
}

PrivateDaemon::PrivateDaemon()
    : process_([&]() -> int {
        support::exec(
            {support::beside_this_program("cuevd"), "--socket", folder_ / "socket", "--log-level", "error"});
      }) {}

PrivateDaemon::~PrivateDaemon() {
  process_.signal(SIGTERM);
  process_.wait(support::Deadline(20s));
}

}  // namespace cuev::bench
