#pragma once

#include <cstddef>

#include "driver/context.hpp"

namespace cuev::driver {

// A stream in a GPU's primary context, for programs that have GPU work of their own.
// The context is current on the creating thread for as long as the stream lives.
class WorkStream {
 public:
  explicit WorkStream(CUdevice device) : context_(device), scope_(context_.get()) {
    cuda().stream_create(&stream_, CU_STREAM_NON_BLOCKING);
  }
  WorkStream(const WorkStream&) = delete;
  WorkStream& operator=(const WorkStream&) = delete;
  ~WorkStream() { loaded_cuda().stream_destroy.unchecked(stream_); }

  [[nodiscard]] CUstream get() const { return stream_; }

  void upload(void* to, const void* from, std::size_t bytes) const {
    cuda().upload(reinterpret_cast<CUdeviceptr>(to), from, bytes, stream_);
  }
  void download(void* to, const void* from, std::size_t bytes) const {
    cuda().download(to, reinterpret_cast<CUdeviceptr>(from), bytes, stream_);
  }
  void synchronize() const { cuda().stream_synchronize(stream_); }

 private:
  PrimaryContext context_;
  ContextScope scope_;
  CUstream stream_ = nullptr;
};

}  // namespace cuev::driver
