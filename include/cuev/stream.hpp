#pragma once

struct CUstream_st;

namespace cuev {

/// A non-owning view of a `cudaStream_t` or `CUstream`. Null is the current context's legacy default stream.
class Stream {
 public:
  constexpr Stream() = default;
  constexpr Stream(CUstream_st* handle) : handle_(handle) {}

  /// The raw handle.
  [[nodiscard]] constexpr CUstream_st* get() const { return handle_; }

 private:
  CUstream_st* handle_ = nullptr;
};

/// The type of `cuev::host`.
struct Host {
  explicit Host() = default;
};

/// In place of a stream: the calling thread. In place of a device: host memory.
inline constexpr Host host{};

}  // namespace cuev
