#include <algorithm>
#include <atomic>
#include <cuev/device.hpp>
#include <cuev/errors.hpp>

#include "client/process/daemon_process.hpp"
#include "client/wait/interrupts.hpp"
#include "driver/context.hpp"
#include "driver/gpus.hpp"
#include "support/format.hpp"
#include "support/grow_only_list.hpp"
#include "support/never_destroyed.hpp"
#include "support/text.hpp"

namespace cuev {
namespace {

using namespace std::chrono_literals;
using driver::is_uuid;
using support::quote;

constexpr auto kHelperTimeout = 120s;

// Asking CUDA here would start it, and then this process could no longer fork CUDA children.
std::vector<std::string> ask_helper() {
  detail::DaemonProcess run({"--list-gpus"}, {});
  const support::Deadline deadline(kHelperTimeout);
  try {
    while (!run.read_output(100ms)) {
      if (deadline.passed())
        throw TimeoutError("the NVIDIA driver did not list the GPUs in time; check nvidia-smi");
      detail::Interrupts::check();
    }
  } catch (...) {
    run.kill();
    throw;
  }
  if (const int signal = run.finish()) {
    throw CudaError(
        support::format("cannot list the GPUs: signal {} ended the helper; check nvidia-smi, and try again",
                        signal),
        CUDA_ERROR_UNKNOWN);
  }
  if (const auto failure = run.failure())
    throw CudaError(support::format("cannot list the GPUs: {}; check nvidia-smi", *failure),
                    CUDA_ERROR_UNKNOWN);
  auto lines = run.lines();
  std::erase_if(lines, [](const auto& line) { return !is_uuid(line); });
  return lines;
}

// Tells an unset variable from an empty one, which hides every GPU.
std::string setting(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr ? support::format("{}={}\n", variable, value) : "";
}

struct GpuListing {
  std::string settings;
  std::vector<std::string> gpus;
};

// A forked child uses what its parent found.
constinit support::NeverDestroyed<support::GrowOnlyList<GpuListing>> gpu_listings;

const std::vector<std::string>& visible_gpus() {
  if (driver::started()) return driver::visible_gpus();
  const std::string settings = setting("CUDA_VISIBLE_DEVICES") + setting("CUDA_DEVICE_ORDER");
  return gpu_listings
      ->find_or_add([&](const GpuListing& known) { return known.settings == settings; },
                    [&] {
                      return GpuListing{settings, ask_helper()};
                    })
      .gpus;
}

}  // namespace

Device Device::ordinal(int ordinal) {
  const auto& gpus = visible_gpus();
  if (ordinal < 0 || static_cast<std::size_t>(ordinal) >= gpus.size()) {
    throw InvalidArgument(
        support::format("there is no GPU {}: this process can see {}; check the NVIDIA driver and "
                        "CUDA_VISIBLE_DEVICES, or use a counter and host buffers",
                        ordinal, gpus.size()));
  }
  return Device(gpus[static_cast<std::size_t>(ordinal)]);
}

Device Device::current() {
  if (!driver::started() || driver::current_context() == nullptr) return ordinal(0);
  return Device(driver::uuid_of(driver::current_device()));
}

Device Device::from_uuid(std::string_view uuid) {
  // The driver gives a MIG instance's UUID as it gives a GPU's, and every release sends it as one.
  std::string name = uuid.starts_with("MIG-") ? support::format("GPU-{}", uuid.substr(4)) : std::string(uuid);
  if (!is_uuid(name))
    throw InvalidArgument(support::format("{} is not a GPU's UUID; see `nvidia-smi -L`", quote(uuid)));
  return Device(std::move(name));
}

int Device::count() { return static_cast<int>(visible_gpus().size()); }

std::optional<int> Device::visible_ordinal() const {
  const auto& gpus = visible_gpus();
  const auto found = std::find(gpus.begin(), gpus.end(), uuid_);
  return found != gpus.end() ? std::optional(static_cast<int>(found - gpus.begin())) : std::nullopt;
}

}  // namespace cuev
