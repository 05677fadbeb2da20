#pragma once

#include <cuev/device.hpp>

#include "client/process/fork.hpp"
#include "driver/context.hpp"

namespace cuev::detail {

// What is known of one life of a CUDA context. There is one object for each, and it is never destroyed, so
// contexts compare by address. A primary context is held from then on, as the CUDA runtime holds it.
class GpuContext {
 public:
  // A green context counts as its primary one.
  static const GpuContext& of(CUcontext context);
  static const GpuContext& primary_of(const Device& device);

  // For a default stream on a thread with no context: the likeliest GPU's primary context.
  static const GpuContext& of_stream(CUstream stream);

  [[nodiscard]] CUcontext get() const { return context_; }
  [[nodiscard]] std::uint64_t id() const { return id_; }
  [[nodiscard]] const Device& device() const { return device_; }
  [[nodiscard]] bool is_primary() const { return primary_; }
  [[nodiscard]] bool is_alive() const { return driver::is_alive(context_, id_); }

  // Whether this is a child that was forked after the context was made. Any lock may then be held for good.
  [[nodiscard]] bool is_inherited() const { return generation_.is_inherited(); }

  // The driver refuses most calls in such a child, but not all.
  void refuse_if_inherited() const {
    if (is_inherited()) driver::throw_forked();
  }

  // Such as "the primary context of GPU-...".
  [[nodiscard]] std::string describe() const;

 private:
  // The context must be current.
  GpuContext(CUcontext context, std::uint64_t id);

  CUcontext context_;
  std::uint64_t id_;
  Device device_;
  bool primary_;
  ForkGeneration generation_;
};

}  // namespace cuev::detail
