#include "tools/demo/report.hpp"

#include <algorithm>
#include <iostream>

#include "driver/gpus.hpp"
#include "support/format.hpp"
#include "support/text.hpp"

namespace cuev::demo {
namespace {

std::string one_decimal(double value) { return support::format("{:.1f}", value); }
double megabytes(std::uint64_t bytes) { return static_cast<double>(bytes) / 1e6; }

}  // namespace

void print_error(const std::string& message) { std::cerr << support::format("cuev-ipc-demo: {}\n", message); }

void show_progress(const Progress& progress, std::size_t files) {
  if (::isatty(STDERR_FILENO) == 0) return;
  std::cerr << support::format("\r{} of {} files, {} MB", progress.files.size(), files,
                               one_decimal(megabytes(progress.bytes)));
}

void clear_progress() {
  if (::isatty(STDERR_FILENO) != 0) std::cerr << "\r\x1b[K";
}

bool print_files(const Listing& listing, const Progress& progress) {
  std::vector<std::string> errors = listing.errors;
  for (const auto& [index, file] : progress.files) {
    const Source& source = listing.sources.at(index);
    if (file.error != 0) {
      errors.push_back(cannot_read(source.path, file.error));
    } else {
      std::cout << support::format("{:08x}  {}  {}\n", file.crc, file.bytes, support::printable(source.name));
    }
  }
  if (!std::cout.flush()) errors.emplace_back("cannot write to standard output");
  std::for_each(errors.begin(), errors.end(), print_error);
  return errors.empty();
}

void print_summary(const Settings& settings, int producers, Progress progress) {
  const double elapsed = support::seconds(support::Clock::now() - progress.started);
  std::sort(progress.round_trips.begin(), progress.round_trips.end());
  const double hand_off = support::seconds(progress.round_trips.at(progress.round_trips.size() / 2)) / 2;
  const std::string device =
      settings.gpu ? support::format("{} ({})", driver::model_of(driver::find_gpu(settings.gpu->uuid())),
                                     settings.gpu->uuid())
                   : "none; host buffers";
  std::cerr << "GPU:        " << device << '\n'
            << "kind:       " << (settings.kind == EventKind::ipc ? "ipc" : "counter") << '\n'
            << "moved:      " << progress.files.size() << " files, " << one_decimal(megabytes(progress.bytes))
            << " MB, from " << producers << (producers == 1 ? " producer\n" : " producers\n")
            << "throughput: " << one_decimal(megabytes(progress.bytes) / elapsed)
            << " MB/s, with reading and CRC-32\n"
            << "hand-off:   " << one_decimal(hand_off * 1e6)
            << " us, half the median round trip with no data\n";
}

}  // namespace cuev::demo
