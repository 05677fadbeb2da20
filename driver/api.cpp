#include "driver/api.hpp"

#include <dlfcn.h>

#include <cuev/errors.hpp>

#include "support/text.hpp"

namespace cuev::driver {
namespace {

using support::concat;

constexpr const char* kLibrary = "libcuda.so.1";
constexpr int kAbi = 12000;

Api api;

[[noreturn]] void throw_too_old(const char* symbol) {
  throw CudaError(concat("the NVIDIA driver lacks ", symbol, "; cuev needs a driver for CUDA 12.0 or later"),
                  CUDA_ERROR_NOT_SUPPORTED);
}

template <class Pointer>
void resolve(PFN_cuGetProcAddress_v12000 lookup, const char* symbol, Function<Pointer>& function) {
  void* address = nullptr;
  CUdriverProcAddressQueryResult status{};
  lookup(symbol, &address, kAbi, CU_GET_PROC_ADDRESS_LEGACY_STREAM, &status);
  if (address == nullptr) throw_too_old(symbol);
  function = {reinterpret_cast<Pointer>(address), symbol};
}

const Api& load() {
  void* library = ::dlopen(kLibrary, RTLD_NOW);
  if (library == nullptr) {
    throw CudaError(concat("there is no NVIDIA driver (", ::dlerror(),
                           "); counters with cuev::host, and host buffers, work without one"),
                    CUDA_ERROR_NO_DEVICE);
  }
  constexpr const char* entry = "cuGetProcAddress_v2";
  const auto lookup = reinterpret_cast<PFN_cuGetProcAddress_v12000>(::dlsym(library, entry));
  if (lookup == nullptr) throw_too_old(entry);
#define CUEV_RESOLVE(member, symbol, version) resolve(lookup, #symbol, api.member);
  CUEV_DRIVER_FUNCTIONS(CUEV_RESOLVE)
#undef CUEV_RESOLVE
  return api;
}

}  // namespace

void throw_error(CUresult result, const char* function) {
  const char* name = nullptr;
  api.get_error_name.unchecked(result, &name);
  throw CudaError(concat(function, " failed: ", name != nullptr ? name : "unknown error", " (", result, ")"),
                  result);
}

const Api& cuda() {
  static const Api& loaded = load();
  return loaded;
}

const Api& loaded_cuda() noexcept { return api; }

void start() {
  const CUresult result = cuda().init.unchecked(0);
  if (result == CUDA_ERROR_NOT_INITIALIZED) {
    throw CudaError(
        "CUDA cannot start, as happens in a process forked after CUDA started in its parent; fork before the "
        "first CUDA call, or start a new program. Host waits and cuev::host records still work here",
        result);
  }
  cuda().init.check(result);
}

bool started() {
  void* library = ::dlopen(kLibrary, RTLD_NOW | RTLD_NOLOAD);
  if (library == nullptr) return false;
  ::dlclose(library);
  CUcontext context = nullptr;
  return cuda().ctx_get_current.unchecked(&context) == CUDA_SUCCESS;
}

}  // namespace cuev::driver
