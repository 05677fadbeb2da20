#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <string>

#include "driver/clock_kernel.hpp"
#include "driver/memory.hpp"
#include "proto/table.hpp"

namespace cuev::detail {

// A mapping that streams of the current context can reach.
class PinnedMapping {
 public:
  // Takes `mapping` only if it succeeds.
  explicit PinnedMapping(support::Mapping& mapping);
  // Shares it, so that it can outlast the pinning.
  explicit PinnedMapping(const std::shared_ptr<support::Mapping>& mapping);
  PinnedMapping(const PinnedMapping&) = delete;
  PinnedMapping& operator=(const PinnedMapping&) = delete;
  ~PinnedMapping();

  [[nodiscard]] CUdeviceptr device_address() const { return registration_.address(); }
  [[nodiscard]] bool in_primary_context() const { return registration_.in_primary_context(); }
  [[nodiscard]] const driver::HostRegistration& registration() const { return registration_; }

 private:
  using Share = std::shared_ptr<support::Mapping>;

  std::unique_ptr<Share> mapping_;
  driver::HostRegistration registration_;
};

struct GateWait {
  std::uint32_t holder;
  std::uint64_t value;
};

// A table's completed words and gates, as one CUDA context sees them. Each context registers a mapping of its
// own, so that one context's end takes nothing from another.
class ContextView {
 public:
  // The context must be current.
  ContextView(std::uint64_t context_id, int table_fd, const proto::Layout& layout);

  [[nodiscard]] CUcontext context() const { return context_; }
  [[nodiscard]] std::uint64_t context_id() const { return context_id_; }
  [[nodiscard]] const std::string& gpu() const { return gpu_; }
  [[nodiscard]] bool is_primary() const { return completed_->in_primary_context(); }
  [[nodiscard]] CUdeviceptr completed_word(std::uint32_t slot) const {
    return completed_->device_address() + slot * proto::kLine;
  }

  // Asks the driver, from any thread. A lost context runs no more work.
  driver::Fate examine();
  [[nodiscard]] bool is_lost() const { return lost_; }

  // Follows a record. Only a primary context can be asked about a fault from another thread, so any other
  // must report it.
  void watch_for_fault(CUstream stream) const noexcept;

  // Queues a wait for a slot's completed word, and then for the gate.
  void wait_for_word(CUstream stream, std::uint32_t slot, std::uint64_t value, GateWait gate) const;

  // The same for an interprocess event, which must stay alive until the stream has passed it. So a
  // marker word takes the hold's id now, and the stream clears it after the wait. Returns false if none is
  // free.
  bool wait_for_event(CUstream stream, CUevent event, std::uint64_t hold, GateWait gate);
  [[nodiscard]] bool has_queued_wait(std::uint64_t hold) const;

  // Loaded on first use.
  const driver::ClockKernel& clock_kernel();

 private:
  friend class ContextViews;

  [[nodiscard]] CUdeviceptr gate_word(std::uint32_t holder) const {
    return gates_->device_address() + holder * sizeof(proto::Word);
  }

  CUcontext context_ = driver::current_context();
  std::uint64_t context_id_;
  std::string gpu_;
  std::unique_ptr<PinnedMapping> completed_;
  std::unique_ptr<PinnedMapping> gates_;
  std::unique_ptr<PinnedMapping> marker_memory_;
  std::span<proto::Word> markers_;
  std::atomic<std::size_t> next_marker_{0};
  std::atomic<bool> lost_{false};
  std::atomic<bool>* has_faulted_ = nullptr;  // outlasts the view, as a callback may
  std::mutex loading_;
  std::optional<driver::ClockKernel> clock_kernel_;
  std::unique_ptr<ContextView> older_;
};

// Only a primary context can be waited for from another thread.
enum class Drained { not_yet, partly, wholly };

// A session's views. The list only grows, so finding one takes no lock.
class ContextViews {
 public:
  ContextViews(int table_fd, const proto::Layout& layout) : table_fd_(table_fd), layout_(layout) {}
  ContextViews(const ContextViews&) = delete;
  ContextViews& operator=(const ContextViews&) = delete;
  ~ContextViews();

  // The context must be current. A green context has its primary one's view.
  ContextView& of(CUcontext context);

  // As `Session::after_streams`. The views must last until then.
  void drain(std::function<void(Drained)> then) const;

 private:
  [[nodiscard]] ContextView* find(std::uint64_t context_id) const;

  int table_fd_;
  proto::Layout layout_;
  std::mutex adding_;
  std::atomic<ContextView*> newest_{nullptr};
};

}  // namespace cuev::detail
