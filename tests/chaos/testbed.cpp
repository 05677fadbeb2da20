#include "tests/chaos/testbed.hpp"

#include <csignal>
#include <cuev/cuev.hpp>
#include <fstream>
#include <thread>

#include "driver/context.hpp"
#include "driver/files.hpp"
#include "tests/chaos/checks.hpp"

namespace cuev::chaos {
namespace {

using namespace std::chrono_literals;

constexpr auto kLongTimeout = 60s;
// Few enough for slots to be reused many times.
constexpr std::size_t kMaxEvents = 1024;
constexpr double kMebibyte = 1 << 20;
constexpr double kMostGrowthMib = 8;

}  // namespace

Testbed::Testbed(Mode mode) : stage_{mode, folder_ / "socket", *board_} {}

Testbed::~Testbed() {
  daemon_.reset();
  for (const pid_t pid : daemons_) driver::remove_files_of(pid);
}

void Testbed::start_daemon() {
  daemon_.emplace([&]() -> int {
    // Or malloc would keep the large blocks that the simulated driver frees, which would look like a leak.
    ::setenv("MALLOC_MMAP_THRESHOLD_", "131072", 1);
    support::exec({support::beside_this_program("cuevd"), "--socket", stage_.socket, "--max-events",
                   std::to_string(kMaxEvents), "--log-level", "error"});
  });
  daemons_.push_back(daemon_->pid());
}

void Testbed::check_daemon() {
  if (const auto code = daemon_->wait(support::Deadline(0s)))
    fail(support::format("the daemon ended by itself with {}", *code));
}

void Testbed::stop_daemon() {
  daemon_->signal(SIGTERM);
  if (daemon_->wait(support::Deadline(kLongTimeout)) != 0) fail("the daemon did not stop cleanly");
  for (const pid_t pid : daemons_) {
    if (!driver::files_of(pid).empty()) fail(support::format("a file of daemon {} is left in /dev/shm", pid));
  }
}

void Testbed::pass_time(std::chrono::microseconds length) {
  const support::Deadline end(length);
  do {
    std::this_thread::sleep_for(end.left(500us));
    ++board_->clock;
  } while (!end.passed());
}

void Testbed::await(std::string_view what, const std::function<bool()>& condition) {
  for (const support::Deadline deadline(kLongTimeout); !condition(); pass_time(500us)) {
    if (deadline.passed()) fail(support::format("gave up waiting for {} after {} kills", what, kills_));
  }
}

bool Testbed::in_child(const std::function<void()>& body) {
  support::ChildProcess child([&] {
    try {
      body();
      return 0;
    } catch (const LimitExceeded&) {
      return 2;
    }
  });
  const auto code = child.wait(support::Deadline(kLongTimeout));
  if (code != 0 && code != 2) fail("a check could not be made");
  return code == 0;
}

// Whether every slot is free. It also makes the daemon open all that it keeps for the GPU.
bool Testbed::fill_the_table() {
  return in_child([&] {
    const auto client = Client::connect({.socket = stage_.socket});
    if (stage_.mode != Mode::host) client.create_buffer({}, 8, Device::ordinal(0)).close();
    if (stage_.mode == Mode::ipc) client.create_event().close();
    for (std::vector<SharedEvent> all; all.size() < kMaxEvents;) all.push_back(client.create_counter());
  });
}

Testbed::Usage Testbed::daemon_usage() const {
  const std::string folder = support::format("/proc/{}", daemon_->pid());
  double all_pages = 0;
  double resident_pages = 0;
  std::ifstream(folder + "/statm") >> all_pages >> resident_pages;
  return {static_cast<std::size_t>(std::distance(std::filesystem::directory_iterator(folder + "/fd"), {})),
          resident_pages * static_cast<double>(::sysconf(_SC_PAGESIZE)) / kMebibyte};
}

double Testbed::free_gpu_mib() {
  if (stage_.mode == Mode::host) return 0;
  const support::Shared<std::size_t> free;
  in_child([&] {
    driver::start();
    const driver::PrimaryContext context(0);
    const driver::ContextScope scope(context.get());
    std::size_t total = 0;
    driver::cuda().mem_get_info(&*free, &total);
  });
  return static_cast<double>(*free) / kMebibyte;
}

std::string Testbed::run(const std::function<std::string()>& scenario) {
  start_daemon();
  fill_the_table();
  pass_time(200ms);  // for the daemon to see that child go
  const Usage before = daemon_usage();
  const double gpu_before = free_gpu_mib();

  std::string report = scenario();

  await("every slot to come back", [&] { return fill_the_table(); });
  await("the daemon's descriptors to come back",
        [&] { return daemon_usage().descriptors <= before.descriptors; });
  const Usage after = daemon_usage();
  const double gpu_after = free_gpu_mib();
  stop_daemon();

  report += support::format(
      "daemon before and after: {} and {} descriptors, {:.1f} and {:.1f} MiB; all {} slots are free\n",
      before.descriptors, after.descriptors, before.resident_mib, after.resident_mib, kMaxEvents);
  if (stage_.mode != Mode::host)
    report += support::format("GPU memory not given back: {:g} MiB\n", gpu_before - gpu_after);
#ifndef CUEV_SANITIZED  // a sanitizer keeps freed memory
  if (after.resident_mib > before.resident_mib + kMostGrowthMib) fail(report + "the daemon has grown");
#endif
  if (gpu_after < gpu_before - kMostGrowthMib)
    fail(report + "GPU memory is missing, unless another program took it");
  return report;
}

}  // namespace cuev::chaos
