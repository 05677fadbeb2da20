#include <array>
#include <cmath>
#include <iostream>

#include "bench/rows.hpp"
#include "bench/table_reporter.hpp"
#include "bench/transports.hpp"
#include "driver/gpus.hpp"
#include "support/format.hpp"
#include "support/text.hpp"

namespace {

using namespace cuev;
using namespace cuev::bench;

void print_help() {
  std::cout << "Measures cuev beside the hand-written alternative, on GPU 0 if there is one.\n"
               "  --json                   print JSON instead of a table\n"
               "  --quick                  only check that everything runs; the figures mean nothing\n"
               "  --benchmark_filter=REGEX, --benchmark_list_tests, --benchmark_out=FILE\n"
               "                           as in Google Benchmark\n";
}

void run_row(benchmark::State& state, const Row& row) {
  Comparison result;
  while (state.KeepRunning()) result = row.measure();
  const std::map<std::string, double> figures{{"p50", result.cuev.p50},
                                              {"p99", result.cuev.p99},
                                              {"cpu_us", result.cuev.cpu},
                                              {"base_p50", result.baseline.p50},
                                              {"base_p99", result.baseline.p99},
                                              {"base_cpu", result.baseline.cpu},
                                              {"speedup", result.baseline.p50 / result.cuev.p50}};
  for (const auto& [name, value] : figures) {
    if (std::isfinite(value)) state.counters[name] = value;
  }
  std::string label = row.unit;
  if (std::isnan(result.cuev.p50)) {
    label = "SKIPPED: it needs the Python package, and PyTorch with CUDA";
  } else if (row.goal.type != Goal::Type::none && !quick) {
    state.counters["goal_met"] = row.goal.met_by(result) ? 1 : 0;
    label += support::format("; {}{}", row.goal.text(), row.goal.met_by(result) ? ": met" : ": MISSED");
  }
  state.SetLabel(label);
}

void register_rows(const std::vector<Row>& rows) {
  for (const Row& row : rows) {
    const std::string name = row.baseline.empty() ? row.name : row.name + ":" + row.baseline;
    benchmark::RegisterBenchmark(name.c_str(), run_row, row)->Iterations(1);
  }
}

std::string gpu_model() {
  return in_fresh_process([] {
           std::array<char, 256> model{};
           driver::model_of(driver::find_gpu(Device::ordinal(0).uuid())).copy(model.data(), model.size() - 1);
           return model;
         })
      .data();
}

int run(const std::vector<std::string_view>& arguments) {
  bool json = false;
  for (const auto argument : arguments) {
    if (argument != "--json" && argument != "--quick") {
      throw InvalidArgument(support::format("unknown argument {}; see --help", support::quote(argument)));
    }
    (argument == "--json" ? json : quick) = true;
  }
  ::setenv("CUEV_AUTOSTART", "0", 1);  // it starts daemons of its own, and waits for them

  register_rows(host_rows());
  const bool has_gpu = Device::count() > 0;
  if (has_gpu) {
    const bool under_mps =
        in_fresh_process([] { return driver::uses_mps(driver::likeliest_gpu()).value_or(false); });
    benchmark::AddCustomContext("mps", under_mps ? "in use" : "not in use");
    for (const auto& rows : {gpu_rows(under_mps), local_rows(), python_rows()}) register_rows(rows);
  }
  benchmark::AddCustomContext("gpu", has_gpu ? gpu_model() : "none, so the GPU rows are skipped");
  if (!has_rust()) benchmark::AddCustomContext("rust", "no cargo was found, so its rows are skipped");
  if (json) {
    benchmark::RunSpecifiedBenchmarks(std::make_unique<benchmark::JSONReporter>().get());
  } else {
    benchmark::RunSpecifiedBenchmarks(std::make_unique<TableReporter>().get());
  }
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    benchmark::Initialize(&argc, argv, print_help);
    return run({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::cerr << "cuev-bench: " << error.what() << '\n';
    return 1;
  }
}
