#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <string>

#include "client/connection/session.hpp"
#include "client/gpu/pinned_mapping.hpp"
#include "driver/clock_kernel.hpp"
#include "driver/memory.hpp"
#include "proto/table.hpp"
#include "support/grow_only_list.hpp"

namespace cuev::detail {

struct GateWait {
  std::uint32_t holder;
  std::uint64_t value;
};

// A table's completed words and gates, as one CUDA context sees them. Each context registers a mapping of its
// own, so that one context's end takes nothing from another.
class ContextMapping {
 public:
  // The context must be current.
  ContextMapping(std::uint64_t context_id, int table_fd, const proto::Layout& layout);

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
  // marker word takes the opening's id now, and the stream clears it after the wait. Returns false if none is
  // free.
  bool wait_for_event(CUstream stream, CUevent event, std::uint64_t opening, GateWait gate);
  [[nodiscard]] bool has_queued_wait(std::uint64_t opening) const;

  // Waits for the work that is queued in the context now. Returns false if it cannot.
  [[nodiscard]] bool drain() const { return is_lost() || completed_->registration().drain_context(); }

  // Loaded on first use.
  const driver::ClockKernel& clock_kernel();

 private:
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
  std::atomic<bool>* has_faulted_ = nullptr;  // outlasts this, as a callback may
  std::mutex loading_;
  std::optional<driver::ClockKernel> clock_kernel_;
};

// Only a primary context can be waited for from another thread.
enum class Drained { not_yet, partly, wholly };

// A session's mappings, one for each context. Finding one takes no lock.
class ContextMappings {
 public:
  explicit ContextMappings(Session& session) : session_(session) {}
  ContextMappings(const ContextMappings&) = delete;
  ContextMappings& operator=(const ContextMappings&) = delete;
  ~ContextMappings();

  // The context must be current. A green context has its primary one's mapping.
  ContextMapping& of(CUcontext context);

  // Has the deferred deleter wait for the GPU work that is queued now, and then call `then`. With none to
  // wait for, this thread may call it.
  void after_streams(std::function<void(Drained)> then) const;

 private:
  using List = support::GrowOnlyList<ContextMapping>;

  Session& session_;
  std::mutex adding_;
  std::unique_ptr<List> mappings_ = std::make_unique<List>();
};

}  // namespace cuev::detail
