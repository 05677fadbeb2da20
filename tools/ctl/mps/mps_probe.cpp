#include "tools/ctl/mps/mps_probe.hpp"

#include <array>
#include <cuev/errors.hpp>
#include <iterator>
#include <sstream>

#include "driver/gpus.hpp"
#include "support/child_process.hpp"
#include "support/format.hpp"
#include "support/shared_memory.hpp"
#include "tools/ctl/mps/mps_control.hpp"

namespace cuev::ctl {
namespace {

struct ProbeReport {
  bool uses_mps;
  std::array<char, 8192> text;  // the GPUs, or the failure
};

int write_report(ProbeReport& report) {
  std::string text;
  int result = 0;
  try {
    const auto& gpus = driver::visible_gpus();
    for (const std::string& gpu : gpus) text += gpu + ' ';
    if (!gpus.empty()) {
      // An older driver cannot tell, but a client's start makes the control daemon start a server.
      const auto told = driver::uses_mps(driver::find_gpu(gpus.front()));
      report.uses_mps = told ? *told : !MpsControl::of_environment().servers().empty();
    }
  } catch (const Error& error) {
    text = error.what();
    result = 1;
  }
  text.copy(report.text.data(), report.text.size() - 1);
  return result;
}

}  // namespace

MpsProbe probe_mps(support::Deadline deadline, const std::function<void()>& check) {
  const support::Shared<ProbeReport> report;
  support::ChildProcess probe([&] { return write_report(*report); });
  std::optional<int> result;
  while (!(result = probe.wait(support::Deadline(std::chrono::milliseconds(20))))) {
    check();
    if (deadline.passed())
      throw TimeoutError("CUDA did not start in time; check nvidia-smi, or raise --timeout");
  }
  const std::string text = report->text.data();
  if (result != 0)
    throw Error(text.empty() ? support::format("a process that started CUDA ended with {}", *result) : text);
  std::istringstream gpus(text);
  return {{std::istream_iterator<std::string>(gpus), {}}, report->uses_mps};
}

}  // namespace cuev::ctl
