// Which GPUs there are, and what they can do. GPUs are named `GPU-<uuid>`, and so are MIG instances.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "driver/api.hpp"

namespace cuev::driver {

enum class Capability { interprocess_events, stream_values, descriptor_export };

// The UUIDs by ordinal. Starts CUDA.
const std::vector<std::string>& visible_gpus();

// Starts CUDA. Throws `InvalidArgument` if this process cannot see the GPU.
CUdevice find_gpu(const std::string& uuid);

// The GPUs on which this process has a primary context. Starts CUDA.
std::vector<CUdevice> gpus_in_use();

// The other visible GPUs that can reach this one's memory, with those in use first. Creates no context.
std::vector<CUdevice> peers_of(CUdevice device);

// The first GPU on which this process has a primary context. Starts CUDA.
std::optional<CUdevice> gpu_in_use();

// The current context's GPU, else one in use, else GPU 0, as CUDA would choose. Starts CUDA.
CUdevice likeliest_gpu();

// Whether a context in this process would keep every other process off the GPU: it is in exclusive-process
// mode, and this process is no client of MPS. True if the driver cannot tell. Creates no context.
bool is_exclusive(CUdevice device);

// Whether this process is a client of MPS. None if the driver is too old to say.
std::optional<bool> uses_mps(CUdevice device);

// False too if the driver does not know the attribute.
bool has_attribute(CUdevice device, CUdevice_attribute attribute);

bool is_uuid(std::string_view text);
std::string uuid_of(CUdevice device);
std::string model_of(CUdevice device);

// Throws a `CudaError` that names the capability if the GPU lacks it.
void require(CUdevice device, Capability capability);

}  // namespace cuev::driver
