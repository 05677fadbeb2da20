#include "bench/daemon_costs.hpp"

#include <cstdio>
#include <fstream>
#include <random>

#include "driver/context.hpp"
#include "support/format.hpp"

namespace cuev::bench {
namespace {

constexpr double kMebibyte = 1 << 20;

double resident(pid_t process) {
  double total_pages = 0;
  double resident_pages = 0;
  std::ifstream(support::format("/proc/{}/statm", process)) >> total_pages >> resident_pages;
  return resident_pages * static_cast<double>(::sysconf(_SC_PAGESIZE)) / kMebibyte;
}

// A daemon with some counters alive.
class Crowd {
 public:
  Crowd(const PrivateDaemon& daemon, int size) : daemon_(daemon), client_(daemon.connect()) {
    for (int i = 0; i < size; ++i)
      alive_.push_back(client_.create_counter(support::format("job42/worker/{}/ready", i)));
  }

  void time_cycles(int count) {
    const double cpu_at_start = cpu_microseconds() + cpu_microseconds(daemon_.pid());
    for (int i = 0; i < count; ++i) {
      const auto start = Clock::now();
      auto created = client_.create_counter("cycle");
      client_.open_event("cycle").close();
      created.close();
      times_.push_back(microseconds(Clock::now() - start));
    }
    cpu_ += cpu_microseconds() + cpu_microseconds(daemon_.pid()) - cpu_at_start;
  }

  [[nodiscard]] Stats stats() const { return summarise(times_, cpu_ / static_cast<double>(times_.size())); }

 private:
  const PrivateDaemon& daemon_;
  Client client_;
  std::vector<SharedEvent> alive_;
  std::vector<double> times_;
  double cpu_ = 0;
};

// Processes that each hold some counters, and do nothing.
class Holders {
 public:
  Holders(const PrivateDaemon& daemon, int processes, int each) : client_(daemon.connect()), each_(each) {
    for (int process = 0; process < processes; ++process) {
      processes_.emplace_back([&]() -> int {
        std::vector<SharedEvent> held;
        held.reserve(static_cast<std::size_t>(each));
        for (int i = 0; i < each; ++i) held.push_back(client_.create_counter(name_of(process, i)));
        for (;;) ::pause();
      });
      client_.open_event(name_of(process, each - 1)).close();
    }
  }

  void time_opens(int count) {
    for (int i = 0; i < count; ++i) {
      const std::string name =
          name_of(random_() % processes_.size(), random_() % static_cast<unsigned>(each_));
      const auto start = Clock::now();
      const auto event = client_.open_event(name);
      times_.push_back(microseconds(Clock::now() - start));
    }
  }

  [[nodiscard]] Stats stats() const { return summarise(times_); }

 private:
  static std::string name_of(auto process, auto index) {
    return support::format("job42/{}/{}", process, index);
  }

  Client client_;
  int each_;
  std::vector<support::ChildProcess> processes_;
  std::minstd_rand random_;
  std::vector<double> times_;
};

double free_gpu_memory() {
  std::size_t free = 0;
  std::size_t total = 0;
  driver::cuda().mem_get_info(&free, &total);
  return static_cast<double>(free) / kMebibyte;
}

}  // namespace

Crowding measure_crowding() {
  const PrivateDaemon quiet;
  const PrivateDaemon busy;
  return in_fresh_process([&] {
    Crowd few(quiet, 100);
    Crowd many(busy, samples(60'000));
    for (int block = 0; block < samples(10); ++block) {
      few.time_cycles(samples(300));
      many.time_cycles(samples(300));
    }
    return Crowding{{many.stats(), few.stats()}, resident(quiet.pid()), resident(busy.pid())};
  });
}

Comparison measure_pause_for_a_look() {
  const PrivateDaemon daemon;
  return in_fresh_process([&] {
    const Holders holders(daemon, 1, samples(60'000));
    const Client client = daemon.connect();
    const auto event = client.create_counter("event");
    const auto longest_open = [&](const std::function<bool()>& go_on) {
      double longest = 0;
      while (go_on()) {
        const auto start = Clock::now();
        client.open_event("event").close();
        longest = std::max(longest, microseconds(Clock::now() - start) / 1000);
      }
      return longest;
    };
    std::vector<double> during;
    std::vector<double> alone;
    for (int look = 0; look < samples(10); ++look) {
      support::ChildProcess inspector([&]() -> int {
        if (std::freopen("/dev/null", "w", stdout) == nullptr) return 1;
        support::exec({support::beside_this_program("cuevctl"), "status", "--socket", client.socket()});
      });
      int opens = 0;
      during.push_back(longest_open([&] { return ++opens == 1 || !inspector.wait(support::Deadline(0s)); }));
      require_success(inspector);
      alone.push_back(longest_open([&] { return --opens > 0; }));
    }
    return Comparison{summarise(during), summarise(alone)};
  });
}

Comparison measure_open_under_load() {
  const PrivateDaemon quiet;
  const PrivateDaemon busy;
  return in_fresh_process([&] {
    Holders one(quiet, 1, 60);
    Holders many(busy, samples(1000), 60);
    for (int block = 0; block < samples(10); ++block) {
      one.time_opens(samples(300));
      many.time_opens(samples(300));
    }
    return Comparison{many.stats(), one.stats()};
  });
}

GpuFootprint measure_gpu_footprint() {
  return in_fresh_process([] {
    driver::start();
    const driver::PrimaryContext context(0);
    const driver::ContextScope scope(context.get());
    const double without = free_gpu_memory();
    const PrivateDaemon daemon;
    const auto counter = daemon.connect().create_counter();
    const double with_counter = free_gpu_memory();
    const auto event = daemon.connect().create_event();
    return GpuFootprint{without - with_counter, without - free_gpu_memory()};
  });
}

}  // namespace cuev::bench
