#include "bench/round_trips.hpp"

#include <sched.h>

#include <array>

#include "driver/memory.hpp"
#include "driver/work_stream.hpp"

namespace cuev::bench {
namespace {

using driver::cuda;

constexpr int kBlocks = 10;
constexpr std::size_t kUploadBytes = 4096;
constexpr const char* kEmptyKernel =
    ".version 7.0\n.target sm_50\n.address_size 64\n.visible .entry empty() { ret; }";

// A side's stream, and the work that it queues.
class Worker {
 public:
  Worker(Work work, const Client& client) : work_(work) {
    if (work == Work::host_only) return;
    driver::start();
    stream_.emplace(0);
    if (work == Work::upload) {
      source_.emplace(client.create_buffer({}, kUploadBytes, host)).pin();
      target_.emplace(client.create_buffer({}, kUploadBytes, Device::ordinal(0)));
      from_ = source_->data();
      to_ = target_->data();
    } else if (work == Work::kernel) {
      CUmodule module = nullptr;
      cuda().module_load(&module, kEmptyKernel);
      cuda().module_get_function(&kernel_, module, "empty");
    }
  }

  [[nodiscard]] CUstream stream() const { return stream_ ? stream_->get() : nullptr; }

  void queue() const {
    if (work_ == Work::upload)
      cuda().upload(reinterpret_cast<CUdeviceptr>(to_), from_, kUploadBytes, stream());
    if (work_ == Work::kernel) cuda().launch_kernel(kernel_, 1, 1, 1, 1, 1, 1, 0, stream(), nullptr, nullptr);
  }

 private:
  Work work_;
  std::optional<driver::WorkStream> stream_;
  std::optional<SharedBuffer> source_;
  std::optional<SharedBuffer> target_;
  void* from_ = nullptr;
  void* to_ = nullptr;
  CUfunction kernel_ = nullptr;
};

// A pipe is fastest when both ends share a core, since then no core has to wake up.
class Affinity {
 public:
  explicit Affinity(bool one_core) {
    ::sched_getaffinity(0, sizeof before_, &before_);
    if (!one_core) return;
    std::size_t core = 0;
    while (!CPU_ISSET(core, &before_)) ++core;
    cpu_set_t only{};
    CPU_SET(core, &only);
    ::sched_setaffinity(0, sizeof only, &only);
  }
  Affinity(const Affinity&) = delete;
  Affinity& operator=(const Affinity&) = delete;
  ~Affinity() { ::sched_setaffinity(0, sizeof before_, &before_); }

 private:
  cpu_set_t before_{};
};

struct Tally {
  End end;
  std::uint64_t round = 0;
  std::vector<double> times = {};
  double cpu = 0;
};

// A sample is one round trip, except where that is too short for the clock or the host runs ahead of the GPU.
int rounds_a_sample(const Scenario& scenario) {
  return scenario.stream_waits ? 50 : scenario.work == Work::host_only ? 16 : 1;
}

void run_block(const Scenario& scenario, const EndConfig& config, const Worker& worker, Tally& tally) {
  const int rounds = rounds_a_sample(scenario);
  const int count = samples(scenario.stream_waits ? 10 : 300);
  double cpu_at_start = 0;
  for (int sample = -1; sample < count; ++sample) {
    if (sample == 0) cpu_at_start = cpu_microseconds();
    const auto start = Clock::now();
    for (int i = 0; i < rounds; ++i) {
      ++tally.round;
      if (config.side == 1) tally.end.await(tally.round);
      worker.queue();
      tally.end.signal(tally.round);
      if (config.side == 0) tally.end.await(tally.round);
    }
    if (config.stream_waits && config.side == 0) cuda().stream_synchronize(config.stream);
    if (sample >= 0) tally.times.push_back(microseconds(Clock::now() - start) / rounds);
  }
  tally.cpu += (cpu_microseconds() - cpu_at_start) / (count * rounds);
  if (config.stream != nullptr) cuda().stream_synchronize(config.stream);
}

using Results = std::array<Stats, 8>;

Results run_side(const Scenario& scenario, int side, const Client& client,
                 const std::vector<Transport>& transports) {
  const Worker worker(scenario.work, client);
  const EndConfig config{side, worker.stream(), scenario.stream_waits};
  std::vector<Tally> tallies;
  tallies.reserve(transports.size());
  for (const Transport& transport : transports) tallies.push_back({transport(config)});
  for (int block = 0; block < samples(kBlocks); ++block) {
    for (std::size_t i = 0; i < tallies.size(); ++i) {
      const Affinity affinity(scenario.methods[i] == Method::pipe_on_one_core);
      run_block(scenario, config, worker, tallies[i]);
    }
  }
  Results results;
  for (std::size_t i = 0; i < tallies.size(); ++i) {
    results.at(i) = summarise(tallies[i].times, tallies[i].cpu / samples(kBlocks));
  }
  return results;
}

}  // namespace

std::map<Method, Stats> measure_round_trips(const Scenario& scenario) {
  const PrivateDaemon daemon;
  const auto client = daemon.connect();
  std::vector<Transport> transports;
  transports.reserve(scenario.methods.size());
  for (const Method method : scenario.methods) transports.push_back(make_transport(method, client));

  const support::Shared<Results> answering;
  support::ChildProcess answerer([&] {
    *answering = run_side(scenario, 1, client, transports);
    return 0;
  });
  const Results asking = in_fresh_process([&] { return run_side(scenario, 0, client, transports); });
  require_success(answerer);

  std::map<Method, Stats> by_method;
  for (std::size_t i = 0; i < transports.size(); ++i) {
    by_method[scenario.methods[i]] = {asking.at(i).p50, asking.at(i).p99,
                                      asking.at(i).cpu + answering->at(i).cpu};
  }
  return by_method;
}

}  // namespace cuev::bench
