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

/// An argument that is either a stream or `cuev::host`.
class StreamOrHost {
 public:
  constexpr StreamOrHost(Stream stream) : stream_(stream) {}
  constexpr StreamOrHost(CUstream_st* handle) : stream_(handle) {}
  constexpr StreamOrHost(Host /*host*/) : is_host_(true) {}

  [[nodiscard]] constexpr bool is_host() const { return is_host_; }
  [[nodiscard]] constexpr Stream stream() const { return stream_; }

 private:
  Stream stream_;
  bool is_host_ = false;
};

}  // namespace cuev
