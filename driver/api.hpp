// The CUDA driver, loaded at run time so that one binary runs with or without a GPU.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <string>

struct CUgreenCtx_st;  // CUDA 12.0's headers lack it

namespace cuev::driver {

// Our name, the driver's name, and the newest version of its signature at the 12.0 ABI.
#define CUEV_DRIVER_FUNCTIONS(X)                                     \
  X(init, cuInit, 2000)                                              \
  X(get_error_name, cuGetErrorName, 6000)                            \
  X(device_get, cuDeviceGet, 2000)                                   \
  X(device_get_count, cuDeviceGetCount, 2000)                        \
  X(device_get_name, cuDeviceGetName, 2000)                          \
  X(device_get_uuid, cuDeviceGetUuid, 11040)                         \
  X(device_get_attribute, cuDeviceGetAttribute, 2000)                \
  X(device_can_access_peer, cuDeviceCanAccessPeer, 4000)             \
  X(primary_retain, cuDevicePrimaryCtxRetain, 7000)                  \
  X(primary_release, cuDevicePrimaryCtxRelease, 11000)               \
  X(primary_reset, cuDevicePrimaryCtxReset, 11000)                   \
  X(primary_get_state, cuDevicePrimaryCtxGetState, 7000)             \
  X(ctx_create, cuCtxCreate, 11040)                                  \
  X(ctx_get_current, cuCtxGetCurrent, 4000)                          \
  X(ctx_push, cuCtxPushCurrent, 4000)                                \
  X(ctx_pop, cuCtxPopCurrent, 4000)                                  \
  X(ctx_get_device, cuCtxGetDevice, 2000)                            \
  X(ctx_get_id, cuCtxGetId, 12000)                                   \
  X(ctx_get_limit, cuCtxGetLimit, 3010)                              \
  X(ctx_set_limit, cuCtxSetLimit, 3010)                              \
  X(ctx_synchronize, cuCtxSynchronize, 2000)                         \
  X(stream_create, cuStreamCreate, 2000)                             \
  X(stream_destroy, cuStreamDestroy, 4000)                           \
  X(stream_query, cuStreamQuery, 2000)                               \
  X(stream_synchronize, cuStreamSynchronize, 2000)                   \
  X(stream_get_ctx, cuStreamGetCtx, 9020)                            \
  X(stream_get_id, cuStreamGetId, 12000)                             \
  X(stream_begin_capture, cuStreamBeginCapture, 10010)               \
  X(stream_end_capture, cuStreamEndCapture, 10000)                   \
  X(stream_is_capturing, cuStreamIsCapturing, 10000)                 \
  X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, 10010) \
  X(stream_add_callback, cuStreamAddCallback, 5000)                  \
  X(stream_wait_event, cuStreamWaitEvent, 3020)                      \
  X(stream_wait_value, cuStreamWaitValue64, 11070)                   \
  X(stream_write_value, cuStreamWriteValue64, 11070)                 \
  X(stream_batch_mem_op, cuStreamBatchMemOp, 11070)                  \
  X(event_create, cuEventCreate, 2000)                               \
  X(event_destroy, cuEventDestroy, 4000)                             \
  X(event_record, cuEventRecord, 2000)                               \
  X(event_record_with_flags, cuEventRecordWithFlags, 11010)          \
  X(event_elapsed, cuEventElapsedTime, 2000)                         \
  X(event_query, cuEventQuery, 2000)                                 \
  X(event_synchronize, cuEventSynchronize, 2000)                     \
  X(ipc_get_event_handle, cuIpcGetEventHandle, 4010)                 \
  X(ipc_open_event_handle, cuIpcOpenEventHandle, 4010)               \
  X(host_alloc, cuMemHostAlloc, 2020)                                \
  X(host_free, cuMemFreeHost, 2000)                                  \
  X(host_register, cuMemHostRegister, 6050)                          \
  X(host_unregister, cuMemHostUnregister, 4000)                      \
  X(host_get_device_pointer, cuMemHostGetDevicePointer, 3020)        \
  X(pointer_get_attribute, cuPointerGetAttribute, 4000)              \
  X(mem_alloc, cuMemAlloc, 3020)                                     \
  X(mem_free, cuMemFree, 3020)                                       \
  X(mem_get_info, cuMemGetInfo, 3020)                                \
  X(mem_get_granularity, cuMemGetAllocationGranularity, 10020)       \
  X(mem_create, cuMemCreate, 10020)                                  \
  X(mem_release, cuMemRelease, 10020)                                \
  X(mem_export, cuMemExportToShareableHandle, 10020)                 \
  X(mem_import, cuMemImportFromShareableHandle, 10020)               \
  X(mem_address_reserve, cuMemAddressReserve, 10020)                 \
  X(mem_address_free, cuMemAddressFree, 10020)                       \
  X(mem_map, cuMemMap, 10020)                                        \
  X(mem_unmap, cuMemUnmap, 10020)                                    \
  X(mem_set_access, cuMemSetAccess, 10020)                           \
  X(fill, cuMemsetD8Async, 3020)                                     \
  X(upload, cuMemcpyHtoDAsync, 3020)                                 \
  X(download, cuMemcpyDtoHAsync, 3020)                               \
  X(copy, cuMemcpyAsync, 4000)                                       \
  X(graph_instantiate, cuGraphInstantiateWithFlags, 11040)           \
  X(graph_launch, cuGraphLaunch, 10000)                              \
  X(module_load, cuModuleLoadData, 2000)                             \
  X(module_get_function, cuModuleGetFunction, 2000)                  \
  X(launch_kernel, cuLaunchKernel, 4000)

// The name and the number of a result.
std::string describe(CUresult result);

// Whether a result says that the context has faulted, and will run no more work.
bool is_sticky(int result);

[[noreturn]] void throw_forked();
[[noreturn]] void throw_error(CUresult result, const char* function);

// Calling it throws `CudaError` on failure; `unchecked` returns the result instead.
template <class Pointer>
struct Function;

template <class... Arguments>
struct Function<CUresult (*)(Arguments...)> {
  CUresult (*unchecked)(Arguments...) = nullptr;
  const char* name = nullptr;

  void operator()(Arguments... arguments) const { check(unchecked(arguments...)); }
  void check(CUresult result) const {
    if (result != CUDA_SUCCESS) throw_error(result, name);
  }
};

struct Api {
#define CUEV_DECLARE(member, symbol, version) Function<PFN_##symbol##_v##version> member;
  CUEV_DRIVER_FUNCTIONS(CUEV_DECLARE)
#undef CUEV_DECLARE

  // For green contexts. They are null before CUDA 12.4 and 12.5.
  CUresult (*stream_get_green_ctx)(CUstream, CUgreenCtx_st**) = nullptr;
  CUresult (*stream_get_contexts)(CUstream, CUcontext*, CUgreenCtx_st**) = nullptr;
};

// Loads `libcuda.so.1`, without starting CUDA. Throws `CudaError` if it is missing or too old.
const Api& cuda();

// The same for clean-up code and hot paths, which run only after `cuda` has succeeded.
inline constinit Api resolved_api;
inline const Api& loaded_cuda() noexcept { return resolved_api; }

// A function as it was in a release of CUDA, such as 12040, or null if the driver is older. Throws as `cuda`
// does.
void* find_function(const char* symbol, int version);

// Starts CUDA in this process.
void start();

// Whether anything in this process has started CUDA. Loads nothing.
bool started();

}  // namespace cuev::driver
