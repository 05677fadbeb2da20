#include "driver/api.hpp"

#include <dlfcn.h>
#include <link.h>
#include <pthread.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cuev/errors.hpp>
#include <mutex>

#include "support/format.hpp"

namespace cuev::driver {
namespace {

constexpr const char* kLibrary = "libcuda.so.1";
constexpr int kAbi = 12000;

[[noreturn]] void throw_too_old(const char* symbol) {
  throw CudaError(
      support::format("the NVIDIA driver lacks {}; cuev needs a driver for CUDA 12.0 or later", symbol),
      CUDA_ERROR_NOT_SUPPORTED);
}

constinit PFN_cuGetProcAddress_v12000 lookup = nullptr;

void* address_of(const char* symbol, int version) {
  void* address = nullptr;
  CUdriverProcAddressQueryResult status{};
  const CUresult result = lookup(symbol, &address, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, &status);
  return result == CUDA_SUCCESS ? address : nullptr;
}

template <class Pointer>
void resolve(const char* symbol, Function<Pointer>& function) {
  void* address = address_of(symbol, kAbi);
  if (address == nullptr) throw_too_old(symbol);
  function = {reinterpret_cast<Pointer>(address), symbol};
}

template <class Pointer>
bool resolve_optional(const char* symbol, int version, Pointer& function) {
  function = reinterpret_cast<Pointer>(address_of(symbol, version));
  return function != nullptr;
}

const Api& load() {
  void* library = ::dlopen(kLibrary, RTLD_NOW);
  if (library == nullptr) {
    throw CudaError(
        support::format(
            "there is no NVIDIA driver ({}); counters with cuev::host, and host buffers, work without one",
            ::dlerror()),
        CUDA_ERROR_NO_DEVICE);
  }
  constexpr const char* entry = "cuGetProcAddress_v2";
  lookup = reinterpret_cast<PFN_cuGetProcAddress_v12000>(::dlsym(library, entry));
  if (lookup == nullptr) throw_too_old(entry);
#define CUEV_RESOLVE(member, symbol, version) resolve(#symbol, resolved_api.member);
  CUEV_DRIVER_FUNCTIONS(CUEV_RESOLVE)
#undef CUEV_RESOLVE
  resolve_optional("cuStreamGetGreenCtx", 12040, resolved_api.stream_get_green_ctx);
  // NVIDIA's Python bindings ask for it by the first name, and its typedef goes by the second.
  if (!resolve_optional("cuStreamGetCtx_v2", 12050, resolved_api.stream_get_contexts))
    resolve_optional("cuStreamGetCtx", 12050, resolved_api.stream_get_contexts);
  return resolved_api;
}

// The C library's lock on its list stays held in a child that is forked during the call, so forks wait for
// it.
constinit std::mutex listing;
[[maybe_unused]] const int forks_wait =
    ::pthread_atfork([] { listing.lock(); }, [] { listing.unlock(); }, [] { listing.unlock(); });

unsigned long long libraries_ever_loaded() {
  const std::lock_guard lock(listing);
  unsigned long long count = 0;
  ::dl_iterate_phdr(
      [](dl_phdr_info* info, std::size_t /*size*/, void* result) {
        *static_cast<unsigned long long*>(result) = info->dlpi_adds;
        return 1;
      },
      &count);
  return count;
}

// A miss searches the disk, so it is repeated only after some library has been loaded.
bool is_loaded() {
  static std::atomic<bool> found{false};
  static std::atomic<unsigned long long> missed_at{0};
  if (found) return true;
  const auto loads = libraries_ever_loaded();
  if (missed_at == loads) return false;
  if (::dlopen(kLibrary, RTLD_NOW | RTLD_NOLOAD) != nullptr) {
    found = true;
  } else {
    missed_at = loads;
  }
  return found;
}

}  // namespace

std::string describe(CUresult result) {
  const char* name = nullptr;
  resolved_api.get_error_name.unchecked(result, &name);
  return support::format("{} ({})", name != nullptr ? name : "unknown error", static_cast<int>(result));
}

bool is_sticky(int result) {
  constexpr std::array sticky{CUDA_ERROR_ECC_UNCORRECTABLE,
                              CUDA_ERROR_NVLINK_UNCORRECTABLE,
                              CUDA_ERROR_ILLEGAL_ADDRESS,
                              CUDA_ERROR_LAUNCH_TIMEOUT,
                              CUDA_ERROR_ASSERT,
                              CUDA_ERROR_HARDWARE_STACK_ERROR,
                              CUDA_ERROR_ILLEGAL_INSTRUCTION,
                              CUDA_ERROR_MISALIGNED_ADDRESS,
                              CUDA_ERROR_INVALID_ADDRESS_SPACE,
                              CUDA_ERROR_INVALID_PC,
                              CUDA_ERROR_LAUNCH_FAILED,
                              CUDA_ERROR_MPS_CLIENT_TERMINATED,
                              CUDA_ERROR_EXTERNAL_DEVICE};
  // These are newer than CUDA 12.0's headers: a contained error, and a leak of tensor memory.
  constexpr std::array newer{226, 721};
  return std::ranges::count(sticky, result) + std::ranges::count(newer, result) != 0;
}

void throw_forked() {
  throw CudaError(
      "CUDA cannot start, as happens in a process forked after CUDA started in its parent; fork before the "
      "first CUDA call, or start a new program. Host waits and host records still work here",
      CUDA_ERROR_NOT_INITIALIZED);
}

void throw_error(CUresult result, const char* function) {
  if (result == CUDA_ERROR_NOT_INITIALIZED) throw_forked();
  const char* cure =
      is_sticky(result)
          ? "; some GPU work has faulted and ended the context, so fix that and restart the process"
      : result == CUDA_ERROR_OPERATING_SYSTEM ? "; check `ulimit -n`, and that /dev/shm has room"
                                              : "";
  throw CudaError(support::format("{} failed: {}{}", function, describe(result), cure), result);
}

const Api& cuda() {
  static const Api& loaded = load();
  return loaded;
}

void* find_function(const char* symbol, int version) {
  cuda();
  return address_of(symbol, version);
}

void start() { cuda().init(0); }

bool started() {
  CUcontext context = nullptr;
  return is_loaded() && cuda().ctx_get_current.unchecked(&context) == CUDA_SUCCESS;
}

}  // namespace cuev::driver
