#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <bitset>
#include <cstring>
#include <filesystem>
#include <map>

#include "support/format.hpp"
#include "support/text.hpp"
#include "tests/sim/sim.hpp"

namespace sim {
namespace {

using cuev::support::environment;

constexpr const char* kMemoryName = "simulated-gpu-memory-";
constexpr std::size_t kGranularity = std::size_t{2} << 20;
constexpr std::size_t kLargestAllocation = std::size_t{1} << 30;

struct Range {
  std::size_t bytes;
  CUcontext context;
  bool portable;
};

struct GpuRange {
  std::size_t bytes;
  int owner;  // a physical GPU
  std::bitset<8> granted = {};
};

// By start.
std::map<CUdeviceptr, Range>& registered() {
  static auto* ranges = new std::map<CUdeviceptr, Range>;
  return *ranges;
}

std::map<CUdeviceptr, GpuRange>& mapped() {
  static auto* ranges = new std::map<CUdeviceptr, GpuRange>;
  return *ranges;
}

template <class Value>
Value* holder_of(CUdeviceptr address, std::map<CUdeviceptr, Value>& ranges) {
  auto range = ranges.upper_bound(address);
  if (range == ranges.begin()) return nullptr;
  --range;
  return address < range->first + range->second.bytes ? &range->second : nullptr;
}

void* pointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

// An allocation's handle is its descriptor.
int descriptor(CUmemGenericAllocationHandle handle) { return static_cast<int>(handle); }

int owner_of(CUmemGenericAllocationHandle handle) {
  const std::string name =
      std::filesystem::read_symlink(cuev::support::format("/proc/self/fd/{}", descriptor(handle)));
  return name.at(name.find(kMemoryName) + std::strlen(kMemoryName)) - '0';
}

CUresult checked(bool succeeded) { return succeeded ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }

}  // namespace

bool is_registered(CUdeviceptr address) {
  const std::lock_guard lock(state_mutex());
  const Range* range = holder_of(address, registered());
  return range != nullptr && (range->portable || range->context == current());
}

bool may_access(CUdevice device, const void* address) {
  const std::lock_guard lock(state_mutex());
  const GpuRange* range = holder_of(reinterpret_cast<CUdeviceptr>(address), mapped());
  return range == nullptr || range->granted.test(static_cast<std::size_t>(device));
}

void forget_memory_of(CUcontext context) {
  std::erase_if(registered(), [&](const auto& range) { return range.second.context == context; });
}

CUresult pointer_get_attribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  SIM_REQUIRE_STARTED();
  const std::lock_guard lock(state_mutex());
  const auto range = registered().find(address);
  SIM_REQUIRE(attribute == CU_POINTER_ATTRIBUTE_CONTEXT && range != registered().end(),
              CUDA_ERROR_INVALID_VALUE);
  *static_cast<CUcontext*>(value) = range->second.context;
  return CUDA_SUCCESS;
}

CUresult mem_alloc(CUdeviceptr* address, std::size_t bytes) {
  SIM_REQUIRE_CONTEXT();
  *address = reinterpret_cast<CUdeviceptr>(std::malloc(bytes));
  return CUDA_SUCCESS;
}

CUresult mem_free(CUdeviceptr address) {
  SIM_REQUIRE_CONTEXT();
  drain(current());
  std::free(pointer(address));
  return CUDA_SUCCESS;
}

CUresult host_register(void* memory, std::size_t bytes, unsigned flags) {
  SIM_REQUIRE_CONTEXT();
  SIM_REQUIRE_NO_CAPTURE();
  const auto address = reinterpret_cast<CUdeviceptr>(memory);
  const std::lock_guard lock(state_mutex());
  SIM_REQUIRE(!is_registered(address), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
  registered()[address] = {bytes, current_green() != nullptr ? current_green() : current(),
                           (flags & CU_MEMHOSTREGISTER_PORTABLE) != 0};
  return CUDA_SUCCESS;
}

CUresult host_unregister(void* memory) {
  SIM_REQUIRE_CONTEXT();
  SIM_REQUIRE_NO_CAPTURE();
  drain(current());
  const std::lock_guard lock(state_mutex());
  return checked(registered().erase(reinterpret_cast<CUdeviceptr>(memory)) == 1);
}

CUresult host_alloc(void** memory, std::size_t bytes, unsigned flags) {
  SIM_REQUIRE_CONTEXT();
  SIM_REQUIRE(bytes <= kLargestAllocation, CUDA_ERROR_OUT_OF_MEMORY);
  *memory = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return host_register(*memory, bytes, flags);
}

// Does not wait for queued work, which then faults.
CUresult host_free(void* memory) {
  SIM_REQUIRE_CONTEXT();
  SIM_REQUIRE_NO_CAPTURE();
  const std::lock_guard lock(state_mutex());
  const auto range = registered().extract(reinterpret_cast<CUdeviceptr>(memory));
  return checked(!range.empty() && ::munmap(memory, range.mapped().bytes) == 0);
}

CUresult host_get_device_pointer(CUdeviceptr* address, void* memory, unsigned /*flags*/) {
  SIM_REQUIRE_CONTEXT();
  *address = reinterpret_cast<CUdeviceptr>(memory);
  return checked(is_registered(*address));
}

CUresult mem_get_info(std::size_t* free, std::size_t* total) {
  *free = *total = kLargestAllocation;
  return CUDA_SUCCESS;
}

CUresult mem_get_granularity(std::size_t* bytes, const CUmemAllocationProp* /*properties*/,
                             CUmemAllocationGranularity_flags /*option*/) {
  *bytes = kGranularity;
  return CUDA_SUCCESS;
}

// New memory is dirty. Its file's name tells other processes its GPU, and whether it was made for RDMA.
CUresult mem_create(CUmemGenericAllocationHandle* handle, std::size_t bytes,
                    const CUmemAllocationProp* properties, unsigned long long /*flags*/) {
  SIM_REQUIRE_STARTED();
  SIM_REQUIRE_NO_CAPTURE();
  SIM_REQUIRE(bytes % kGranularity == 0, CUDA_ERROR_INVALID_VALUE);
  SIM_REQUIRE(bytes <= kLargestAllocation, CUDA_ERROR_OUT_OF_MEMORY);
  const bool for_rdma = properties->allocFlags.gpuDirectRDMACapable != 0;
  SIM_REQUIRE(!for_rdma || environment("CUEV_SIM_REFUSES") != "rdma", CUDA_ERROR_INVALID_DEVICE);
  const std::string name = cuev::support::format("{}{}{}", kMemoryName, physical_gpu(properties->location.id),
                                                 for_rdma ? "-rdma" : "");
  const int fd = ::memfd_create(name.c_str(), MFD_CLOEXEC);
  *handle = static_cast<CUmemGenericAllocationHandle>(fd);
  const std::vector<char> dirt(bytes, 'x');
  return checked(::write(fd, dirt.data(), bytes) == static_cast<ssize_t>(bytes));
}

CUresult mem_release(CUmemGenericAllocationHandle handle) {
  return checked(::close(descriptor(handle)) == 0);
}

CUresult mem_export(void* fd, CUmemGenericAllocationHandle handle, CUmemAllocationHandleType /*type*/,
                    unsigned long long /*flags*/) {
  *static_cast<int*>(fd) = ::fcntl(descriptor(handle), F_DUPFD_CLOEXEC, 0);
  return checked(*static_cast<int*>(fd) >= 0);
}

CUresult mem_import(CUmemGenericAllocationHandle* handle, void* fd, CUmemAllocationHandleType /*type*/) {
  SIM_REQUIRE_STARTED();
  const int copy = ::fcntl(static_cast<int>(reinterpret_cast<std::uintptr_t>(fd)), F_DUPFD_CLOEXEC, 0);
  *handle = static_cast<CUmemGenericAllocationHandle>(copy);
  return checked(copy >= 0);
}

CUresult mem_address_reserve(CUdeviceptr* address, std::size_t bytes, std::size_t /*alignment*/,
                             CUdeviceptr /*wanted*/, unsigned long long /*flags*/) {
  void* memory = ::mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  *address = reinterpret_cast<CUdeviceptr>(memory);
  return checked(memory != MAP_FAILED);
}

CUresult mem_address_free(CUdeviceptr address, std::size_t bytes) {
  return checked(::munmap(pointer(address), bytes) == 0);
}

CUresult mem_map(CUdeviceptr address, std::size_t bytes, std::size_t /*offset*/,
                 CUmemGenericAllocationHandle handle, unsigned long long /*flags*/) {
  const std::lock_guard lock(state_mutex());
  mapped()[address] = {bytes, owner_of(handle)};
  return checked(::mmap(pointer(address), bytes, PROT_NONE, MAP_SHARED | MAP_FIXED, descriptor(handle), 0) !=
                 MAP_FAILED);
}

// Does not wait for queued work, which then faults.
CUresult mem_unmap(CUdeviceptr address, std::size_t bytes) {
  const std::lock_guard lock(state_mutex());
  mapped().erase(address);
  return checked(::mprotect(pointer(address), bytes, PROT_NONE) == 0);
}

CUresult mem_set_access(CUdeviceptr address, std::size_t bytes, const CUmemAccessDesc* access,
                        std::size_t count) {
  const std::lock_guard lock(state_mutex());
  GpuRange* range = holder_of(address, mapped());
  SIM_REQUIRE(range != nullptr, CUDA_ERROR_INVALID_VALUE);
  for (const CUmemAccessDesc* one = access; one < access + count; ++one) {
    if (physical_gpu(one->location.id) != range->owner) {
      SIM_REQUIRE(!is_set("CUEV_SIM_NO_PEERS"), CUDA_ERROR_INVALID_DEVICE);
      SIM_REQUIRE(environment("CUEV_SIM_REFUSES") != "peers", CUDA_ERROR_TOO_MANY_PEERS);
    }
    range->granted.set(static_cast<std::size_t>(one->location.id));
  }
  return checked(::mprotect(pointer(address), bytes, PROT_READ | PROT_WRITE) == 0);
}

}  // namespace sim
