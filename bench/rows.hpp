#pragma once

#include <functional>
#include <string>

#include "bench/measure.hpp"

namespace cuev::bench {

struct Goal {
  enum class Type { none, times_faster, within_times, at_most } type = Type::none;
  double figure = 0;

  // Ratios go by the medians, and `at_most` by the 99th percentile.
  [[nodiscard]] bool met_by(const Comparison& result) const;
  [[nodiscard]] std::string text() const;
};

struct Row {
  std::string name;
  std::string baseline;
  std::string unit;
  Goal goal;
  std::function<Comparison()> measure;  // rows that share a measurement run it once
};

std::vector<Row> host_rows();
std::vector<Row> gpu_rows(bool under_mps);
std::vector<Row> local_rows();
std::vector<Row> python_rows();

}  // namespace cuev::bench
