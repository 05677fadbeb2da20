#pragma once

#include <atomic>

#include "bench/measure.hpp"
#include "driver/memory.hpp"
#include "driver/work_stream.hpp"

namespace cuev::bench {

// A stream whose work finishes exactly when the host says.
class GatedStream {
 public:
  [[nodiscard]] CUstream get() const { return stream_.get(); }
  void hold() const {
    driver::cuda().stream_wait_value(get(), pinned_.address(), *gate_ + 1, CU_STREAM_WAIT_VALUE_GEQ);
  }
  void release() const { ++*gate_; }
  [[nodiscard]] std::uint64_t releases() const { return *gate_; }

 private:
  driver::WorkStream stream_{first_gpu()};
  support::Shared<std::atomic<std::uint64_t>> gate_;
  driver::HostRegistration pinned_{&*gate_, sizeof *gate_};
};

}  // namespace cuev::bench
