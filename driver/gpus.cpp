#include "driver/gpus.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <boost/uuid/uuid.hpp>
#include <boost/uuid/uuid_io.hpp>
#include <cuev/errors.hpp>
#include <functional>
#include <memory>

#include "driver/context.hpp"
#include "support/format.hpp"
#include "support/text.hpp"

namespace cuev::driver {
namespace {

// CU_DEVICE_ATTRIBUTE_MPS_ENABLED, which is newer than CUDA 12.0's headers.
constexpr auto kMpsEnabled = static_cast<CUdevice_attribute>(133);

void require_attribute(CUdevice device, CUdevice_attribute attribute, const char* description) {
  int supported = 0;
  cuda().device_get_attribute(&supported, attribute, device);
  if (supported == 0) {
    throw CudaError(support::format("{} or its driver does not support {}", uuid_of(device), description),
                    CUDA_ERROR_NOT_SUPPORTED);
  }
}

CUdevice device_at(int ordinal) {
  CUdevice device = 0;
  cuda().device_get(&device, ordinal);
  return device;
}

std::vector<CUdevice> visible_devices() {
  std::vector<CUdevice> devices(visible_gpus().size());
  for (std::size_t i = 0; i < devices.size(); ++i) devices[i] = device_at(static_cast<int>(i));
  return devices;
}

std::vector<std::string> list_gpus() {
  if (cuda().init.unchecked(0) == CUDA_ERROR_NO_DEVICE) return {};
  start();
  int count = 0;
  cuda().device_get_count(&count);
  std::vector<std::string> uuids;
  uuids.reserve(static_cast<std::size_t>(count));
  for (int ordinal = 0; ordinal < count; ++ordinal) uuids.push_back(uuid_of(device_at(ordinal)));
  return uuids;
}

}  // namespace

// The list is fixed once CUDA has started. It is kept without a lock, which a fork could copy in its held
// state.
const std::vector<std::string>& visible_gpus() {
  static std::atomic<const std::vector<std::string>*> kept{nullptr};
  if (const auto* known = kept.load(); known != nullptr && (known->empty() || started())) return *known;
  auto listed = std::make_unique<const std::vector<std::string>>(list_gpus());
  const std::vector<std::string>* winner = nullptr;
  return kept.compare_exchange_strong(winner, listed.get()) ? *listed.release() : *winner;
}

CUdevice find_gpu(const std::string& uuid) {
  const auto& uuids = visible_gpus();
  const auto found = std::find(uuids.begin(), uuids.end(), uuid);
  if (found == uuids.end()) {
    throw InvalidArgument(
        support::format("{} is not visible to {}; check its CUDA_VISIBLE_DEVICES against `nvidia-smi -L`",
                        support::printable(uuid), support::printable(program_invocation_short_name)));
  }
  return device_at(static_cast<int>(found - uuids.begin()));
}

std::vector<CUdevice> gpus_in_use() {
  auto devices = visible_devices();
  std::erase_if(devices, std::not_fn(primary_is_active));
  return devices;
}

std::vector<CUdevice> peers_of(CUdevice device) {
  auto peers = visible_devices();
  std::erase_if(peers, [&](CUdevice peer) {
    int can = 0;
    return peer == device || cuda().device_can_access_peer.unchecked(&can, peer, device) != CUDA_SUCCESS ||
           can == 0;
  });
  std::ranges::partition(peers, primary_is_active);
  return peers;
}

std::optional<CUdevice> gpu_in_use() {
  const auto devices = gpus_in_use();
  return devices.empty() ? std::nullopt : std::optional(devices.front());
}

CUdevice likeliest_gpu() {
  if (visible_gpus().empty()) {
    throw InvalidArgument("this process can see no GPU; check the NVIDIA driver and CUDA_VISIBLE_DEVICES");
  }
  return current_context() != nullptr ? current_device() : gpu_in_use().value_or(device_at(0));
}

bool is_exclusive(CUdevice device) {
  int mode = CU_COMPUTEMODE_DEFAULT;
  const CUresult result =
      cuda().device_get_attribute.unchecked(&mode, CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, device);
  if (result == CUDA_SUCCESS && mode != CU_COMPUTEMODE_EXCLUSIVE_PROCESS) return false;
  return !uses_mps(device).value_or(false);
}

std::optional<bool> uses_mps(CUdevice device) {
  int value = 0;
  if (cuda().device_get_attribute.unchecked(&value, kMpsEnabled, device) != CUDA_SUCCESS) return std::nullopt;
  return value != 0;
}

bool has_attribute(CUdevice device, CUdevice_attribute attribute) {
  int value = 0;
  return cuda().device_get_attribute.unchecked(&value, attribute, device) == CUDA_SUCCESS && value != 0;
}

bool is_uuid(std::string_view text) {
  constexpr std::string_view shape = "GPU-xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx";
  constexpr std::string_view digits = "0123456789abcdef";
  return std::equal(shape.begin(), shape.end(), text.begin(), text.end(), [&](char wanted, char found) {
    return wanted == 'x' ? digits.find(found) != std::string_view::npos : wanted == found;
  });
}

std::string uuid_of(CUdevice device) {
  CUuuid raw{};
  cuda().device_get_uuid(&raw, device);
  boost::uuids::uuid uuid{};
  std::copy(std::begin(raw.bytes), std::end(raw.bytes), uuid.begin());
  return "GPU-" + to_string(uuid);
}

std::string model_of(CUdevice device) {
  std::array<char, 256> name{};
  cuda().device_get_name(name.data(), name.size() - 1, device);
  return name.data();
}

void require(CUdevice device, Capability capability) {
  switch (capability) {
    case Capability::interprocess_events:
      return require_attribute(device, CU_DEVICE_ATTRIBUTE_IPC_EVENT_SUPPORTED,
                               "interprocess events; use a counter");
    case Capability::stream_values:
      return require_attribute(device, CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS,
                               "64-bit stream memory operations, which record and block need");
    case Capability::descriptor_export:
      return require_attribute(device, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
                               "exporting memory as a descriptor; use a host buffer");
  }
}

}  // namespace cuev::driver
