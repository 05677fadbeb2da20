#include "driver/clock_kernel.hpp"

#include "driver/context.hpp"

namespace cuev::driver {
namespace {

// As PTX, which the driver compiles for any GPU, so that building needs no nvcc.
constexpr const char* kSource = R"(
.version 7.0
.target sm_50
.address_size 64
.visible .entry cuev_stamp(.param .u64 target) {
  .reg .u64 %time, %address;
  mov.u64 %time, %globaltimer;
  ld.param.u64 %address, [target];
  st.volatile.u64 [%address], %time;
  ret;
}
)";

}  // namespace

ClockKernel::ClockKernel() {
  const RelaxedCaptureScope relaxed;
  CUmodule module = nullptr;
  cuda().module_load(&module, kSource);
  cuda().module_get_function(&function_, module, "cuev_stamp");
}

void ClockKernel::launch(CUstream stream, CUdeviceptr target) const {
  void* parameter = &target;
  cuda().launch_kernel(function_, 1, 1, 1, 1, 1, 1, 0, stream, &parameter, nullptr);
}

}  // namespace cuev::driver
