#include "bench/oversubscription.hpp"

#include <sched.h>

#include <array>
#include <thread>

#include "bench/transports.hpp"

namespace cuev::bench {
namespace {

constexpr std::size_t kPairs = 8;
constexpr int kCores = 2;

void keep_to_first_cores() {
  cpu_set_t allowed{};
  ::sched_getaffinity(0, sizeof allowed, &allowed);
  cpu_set_t kept{};
  for (std::size_t core = 0; core < CPU_SETSIZE && CPU_COUNT(&kept) < kCores; ++core) {
    if (CPU_ISSET(core, &allowed)) CPU_SET(core, &kept);
  }
  ::sched_setaffinity(0, sizeof kept, &kept);
}

struct Race {
  std::atomic<std::size_t> ready;
  std::array<Clock::time_point, 2 * kPairs> starts;
  std::array<Clock::time_point, 2 * kPairs> ends;
};

void run_end(const End& end, int side, std::uint64_t first, std::uint64_t last) {
  for (std::uint64_t round = first; round <= last; ++round) {
    if (side == 1) end.await(round);
    end.signal(round);
    if (side == 0) end.await(round);
  }
}

double time_one_race(Method method, const Client& client) {
  const auto rounds = static_cast<std::uint64_t>(samples(5000));
  const support::Shared<Race> race;
  std::vector<Transport> transports;
  std::vector<support::ChildProcess> processes;
  for (std::size_t index = 0; index < 2 * kPairs; ++index) {
    const int side = static_cast<int>(index % 2);
    if (side == 0) transports.push_back(make_transport(method, client));
    processes.emplace_back([&] {
      keep_to_first_cores();
      const End end = transports.back()({side, nullptr, false});
      run_end(end, side, 1, 1);
      for (++race->ready; race->ready < 2 * kPairs;) std::this_thread::yield();
      race->starts.at(index) = Clock::now();
      run_end(end, side, 2, rounds + 1);
      race->ends.at(index) = Clock::now();
      return 0;
    });
  }
  for (auto& process : processes) require_success(process);
  return microseconds(std::ranges::max(race->ends) - std::ranges::min(race->starts)) /
         static_cast<double>(rounds);
}

}  // namespace

Oversubscription measure_oversubscription() {
  const PrivateDaemon daemon;
  const auto client = daemon.connect();
  constexpr std::array methods{Method::counter, Method::spinning_counter, Method::pipe};
  std::array<std::vector<double>, methods.size()> times;
  for (int race = 0; race < samples(9); ++race) {
    for (std::size_t i = 0; i < methods.size(); ++i)
      times.at(i).push_back(time_one_race(methods.at(i), client));
  }
  return {summarise(times[0]), summarise(times[1]), summarise(times[2])};
}

}  // namespace cuev::bench
