#pragma once

#include "driver/api.hpp"

namespace cuev::driver {

// A kernel that stores the GPU's clock, in nanoseconds. Every process on that GPU reads the same clock.
class ClockKernel {
 public:
  // Loads it into the current context, which keeps it to the end.
  ClockKernel();

  void launch(CUstream stream, CUdeviceptr target) const;

 private:
  CUfunction function_ = nullptr;
};

}  // namespace cuev::driver
