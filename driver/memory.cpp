#include "driver/memory.hpp"

#include <fcntl.h>
#include <sys/mman.h>

#include <cuev/errors.hpp>
#include <memory>

#include "driver/gpus.hpp"
#include "driver/work_stream.hpp"
#include "support/format.hpp"
#include "support/round_up.hpp"

namespace cuev::driver {
namespace {

constexpr auto kHandleType = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

CUmemAllocationProp properties(CUdevice device) {
  CUmemAllocationProp result{};
  result.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  result.requestedHandleTypes = kHandleType;
  result.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  result.location.id = device;
  return result;
}

[[noreturn]] void throw_no_room(CUdevice device, std::size_t bytes) {
  throw LimitExceeded(support::format(
      "{} has no room for {} more bytes; close other buffers, or ask for less", uuid_of(device), bytes));
}

std::size_t padded(CUdevice device, std::size_t bytes) {
  const auto wanted = properties(device);
  std::size_t unit = 0;
  cuda().mem_get_granularity(&unit, &wanted, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
  if (bytes > SIZE_MAX / 2) throw_no_room(device, bytes);
  return support::round_up(bytes, unit);
}

struct ReleaseAllocation {
  void operator()(const CUmemGenericAllocationHandle* handle) const {
    loaded_cuda().mem_release.unchecked(*handle);
  }
};
using AllocationGuard = std::unique_ptr<CUmemGenericAllocationHandle, ReleaseAllocation>;

void unmap(CUdeviceptr address, std::size_t bytes) {
  loaded_cuda().mem_unmap.unchecked(address, bytes);
  loaded_cuda().mem_address_free.unchecked(address, bytes);
}

CUresult grant(CUdevice device, CUdeviceptr address, std::size_t bytes) {
  const CUmemAccessDesc access{properties(device).location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  return cuda().mem_set_access.unchecked(address, bytes, &access, 1);
}

CUdeviceptr map(CUdevice device, CUmemGenericAllocationHandle handle, std::size_t bytes) {
  CUdeviceptr address = 0;
  cuda().mem_address_reserve(&address, bytes, 0, 0, 0);
  try {
    cuda().mem_map(address, bytes, 0, handle, 0);
    cuda().mem_set_access.check(grant(device, address, bytes));
  } catch (const CudaError&) {
    unmap(address, bytes);
    throw;
  }
  return address;
}

// A network card can register only memory that was made for it. Some drivers offer that and then refuse.
CUresult create(CUmemGenericAllocationHandle* handle, CUdevice device, std::size_t bytes) {
  if (has_attribute(device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED)) {
    auto for_rdma = properties(device);
    for_rdma.allocFlags.gpuDirectRDMACapable = 1;
    if (cuda().mem_create.unchecked(handle, bytes, &for_rdma, 0) == CUDA_SUCCESS) return CUDA_SUCCESS;
  }
  const auto plain = properties(device);
  return cuda().mem_create.unchecked(handle, bytes, &plain, 0);
}

// Only its own stream ever sees this mapping, so it waits for none of the program's.
void zero(CUdevice device, CUmemGenericAllocationHandle handle, std::size_t bytes) {
  const WorkStream stream(device);
  const CUdeviceptr address = map(device, handle, bytes);
  const CUresult queued = cuda().fill.unchecked(address, 0, bytes, stream.get());
  const CUresult finished = cuda().stream_synchronize.unchecked(stream.get());
  unmap(address, bytes);
  cuda().fill.check(queued);
  cuda().stream_synchronize.check(finished);
}

// Unregistering waits for the context's work as cuCtxSynchronize does, but spoils no graph capture.
void await_queued_work() {
  const Api& api = loaded_cuda();
  constexpr std::size_t bytes = 4096;
  void* page = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  const bool registered =
      page != MAP_FAILED &&
      api.host_register.unchecked(page, bytes, CU_MEMHOSTREGISTER_DEVICEMAP) == CUDA_SUCCESS;
  if (!registered || api.host_unregister.unchecked(page) != CUDA_SUCCESS) api.ctx_synchronize.unchecked();
  if (page != MAP_FAILED) ::munmap(page, bytes);
}

}  // namespace

support::UniqueFd allocate_shareable(CUdevice device, std::size_t bytes) {
  require(device, Capability::descriptor_export);
  const RelaxedCaptureScope relaxed;
  const PrimaryContext context(device);
  const ContextScope scope(context.get());
  const std::size_t length = padded(device, bytes);

  CUmemGenericAllocationHandle handle = 0;
  const CUresult created = create(&handle, device, length);
  if (created == CUDA_ERROR_OUT_OF_MEMORY) throw_no_room(device, bytes);
  cuda().mem_create.check(created);
  const AllocationGuard guard(&handle);
  zero(device, handle, length);

  int exported = -1;
  cuda().mem_export(&exported, handle, kHandleType, 0);
  support::UniqueFd fd(exported);
  ::fcntl(fd.get(), F_SETFD, FD_CLOEXEC);
  return fd;
}

GpuMapping::GpuMapping(CUdevice device, int fd, std::size_t bytes)
    : context_(device), bytes_(padded(device, bytes)) {
  require(device, Capability::descriptor_export);
  const ContextScope scope(context_.get());
  const RelaxedCaptureScope relaxed;
  CUmemGenericAllocationHandle handle = 0;
  cuda().mem_import(&handle, reinterpret_cast<void*>(static_cast<std::uintptr_t>(fd)), kHandleType);
  const AllocationGuard guard(&handle);
  const auto peers = peers_of(device);
  address_ = map(device, handle, bytes_);
  // Enabling peer access does not cover such memory, and nothing tells us when a GPU comes into use. A call
  // for each peer keeps one that refuses, as the ninth may, from costing the others their access.
  for (const CUdevice peer : peers) grant(peer, address_, bytes_);
}

GpuMapping::~GpuMapping() {
  const Api& api = loaded_cuda();
  const RelaxedCaptureScope relaxed;
  // Unlike cudaFree, cuMemUnmap does not wait for work that still uses the memory.
  if (CUcontext context = context_.get(); !is_unused_ && api.ctx_push.unchecked(context) == CUDA_SUCCESS) {
    await_queued_work();
    api.ctx_pop.unchecked(&context);
  }
  unmap(address_, bytes_);
}

void await_work_on(CUdevice device) {
  const RelaxedCaptureScope relaxed;
  const PrimaryContext context(device);
  const ContextScope scope(context.get());
  await_queued_work();
}

HostRegistration::HostRegistration(void* memory, std::size_t bytes) : memory_(memory) {
  const ContextScope scope(base_of(current_context()));
  context_id_ = id_of(current_context());
  const RelaxedCaptureScope relaxed;
  if (current_is_primary()) primary_.emplace(current_device());

  cuda().host_register(memory, bytes, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
  const CUresult result = cuda().host_get_device_pointer.unchecked(&address_, memory, 0);
  if (result != CUDA_SUCCESS) cuda().host_unregister.unchecked(memory);
  cuda().host_get_device_pointer.check(result);
}

// The registration ends with its context, and asking about it needs no handle.
Fate HostRegistration::fate_of_context() const noexcept {
  CUcontext context = nullptr;
  const CUresult found = loaded_cuda().pointer_get_attribute.unchecked(
      static_cast<void*>(&context), CU_POINTER_ATTRIBUTE_CONTEXT, reinterpret_cast<CUdeviceptr>(memory_));
  if (found == CUDA_ERROR_INVALID_VALUE) return Fate::destroyed;
  CUresult answer = found;
  if (found == CUDA_SUCCESS && primary_) {
    clean_up_in(primary_->get(), context_id_, [&](const Api& api) {
      std::size_t unused = 0;
      answer = api.ctx_get_limit.unchecked(&unused, CU_LIMIT_STACK_SIZE);
    });
  }
  return is_sticky(answer) ? Fate::faulted : Fate::alive;
}

bool HostRegistration::drain_context() const noexcept {
  if (primary_) clean_up_in(primary_->get(), context_id_, [](const Api& /*api*/) { await_queued_work(); });
  return primary_.has_value();
}

HostRegistration::~HostRegistration() {
  if (!primary_) return;
  clean_up_in(primary_->get(), context_id_, [&](const Api& api) { api.host_unregister.unchecked(memory_); });
}

}  // namespace cuev::driver
