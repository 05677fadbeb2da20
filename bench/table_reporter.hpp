#pragma once

#include <benchmark/benchmark.h>

namespace cuev::bench {

// Prints each row's counters as one line of a table.
class TableReporter : public benchmark::BenchmarkReporter {
 public:
  bool ReportContext(const Context& context) override;
  void ReportRuns(const std::vector<Run>& runs) override;
};

}  // namespace cuev::bench
