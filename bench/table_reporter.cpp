#include "bench/table_reporter.hpp"

#include <array>
#include <iomanip>

#include "support/format.hpp"

namespace cuev::bench {
namespace {

constexpr int kNameWidth = 48;
constexpr int kFigureWidth = 10;
constexpr std::array kColumns{"p50", "p99", "cpu_us", "base_p50", "base_p99", "base_cpu", "speedup"};

std::string figure(const benchmark::UserCounters& counters, const char* column) {
  const auto found = counters.find(column);
  if (found == counters.end()) return "-";
  const double value = found->second.value;
  return support::format("{:.{}f}", value, value >= 100 ? 0 : value >= 10 ? 1 : 2);
}

}  // namespace

bool TableReporter::ReportContext(const Context& context) {
  PrintBasicContext(&GetErrorStream(), context);
  std::ostream& out = GetOutputStream();
  out << std::left << std::setw(kNameWidth) << "work:baseline" << std::right;
  for (const char* column : kColumns) out << std::setw(kFigureWidth) << column;
  out << "  unit; goal\n";
  return true;
}

void TableReporter::ReportRuns(const std::vector<Run>& runs) {
  std::ostream& out = GetOutputStream();
  for (const Run& run : runs) {
    out << std::left << std::setw(kNameWidth) << run.run_name.function_name << std::right;
    for (const char* column : kColumns) out << std::setw(kFigureWidth) << figure(run.counters, column);
    out << "  " << run.report_label << '\n' << std::flush;
  }
}

}  // namespace cuev::bench
