#pragma once

#include <cstddef>
#include <optional>

#include "driver/context.hpp"
#include "support/unique_fd.hpp"

namespace cuev::driver {

// Zeroed GPU memory that lives as long as some process has its descriptor or a mapping. It waits for none of
// the program's streams and spoils no graph capture. It holds the GPU's primary context only during the call.
support::UniqueFd allocate_shareable(CUdevice device, std::size_t bytes);

// Such memory, mapped for its GPU and for every peer that can have it. The destructor waits for the queued
// work of the GPU's primary context.
class GpuMapping {
 public:
  GpuMapping(CUdevice device, int fd, std::size_t bytes);
  GpuMapping(const GpuMapping&) = delete;
  GpuMapping& operator=(const GpuMapping&) = delete;
  ~GpuMapping();

  [[nodiscard]] CUdeviceptr address() const { return address_; }
  [[nodiscard]] std::uint64_t context_id() const { return id_of(context_.get()); }

  // The owner knows that no queued work uses it, so the destructor need not wait.
  void mark_unused() { is_unused_ = true; }

 private:
  PrimaryContext context_;
  std::size_t bytes_;
  CUdeviceptr address_ = 0;
  bool is_unused_ = false;
};

// Waits for the queued work of a GPU's primary context, and spoils no graph capture.
void await_work_on(CUdevice device);

enum class Fate { alive, faulted, destroyed };

// Host memory that streams can reach, registered in the current context or its base.
// The destructor waits for that context's queued work.
class HostRegistration {
 public:
  HostRegistration(void* memory, std::size_t bytes);
  HostRegistration(const HostRegistration&) = delete;
  HostRegistration& operator=(const HostRegistration&) = delete;
  ~HostRegistration();

  [[nodiscard]] CUdeviceptr address() const { return address_; }

  // Whether the context is its GPU's primary one. Any other may be destroyed by its owner at any time, after
  // which even its handle is unsafe, so there the registration and its memory must be left to the context.
  [[nodiscard]] bool in_primary_context() const { return primary_.has_value(); }

  // For any thread. A fault shows only in a primary context, since asking needs the context's handle.
  [[nodiscard]] Fate fate_of_context() const noexcept;

  // Waits for the context's queued work, from any thread. Returns false at once unless it is a primary one.
  [[nodiscard]] bool drain_context() const noexcept;

 private:
  void* memory_;
  std::optional<PrimaryContext> primary_;
  std::uint64_t context_id_ = 0;
  CUdeviceptr address_ = 0;
};

}  // namespace cuev::driver
