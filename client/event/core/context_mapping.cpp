#include "client/event/core/context_mapping.hpp"

#include <algorithm>

#include "client/process/deferred_deleter.hpp"
#include "driver/gpus.hpp"
#include "support/never_destroyed.hpp"

namespace cuev::detail {
namespace {

using driver::cuda;

constexpr std::size_t kMarkers = 4096;

CUstreamBatchMemOpParams waiting_for(CUdeviceptr word, std::uint64_t least) {
  CUstreamBatchMemOpParams step{};
  step.waitValue.operation = CU_STREAM_MEM_OP_WAIT_VALUE_64;
  step.waitValue.address = word;
  step.waitValue.value64 = least;
  step.waitValue.flags = CU_STREAM_WAIT_VALUE_GEQ;
  return step;
}

CUstreamBatchMemOpParams clearing(CUdeviceptr word) {
  CUstreamBatchMemOpParams step{};
  step.writeValue.operation = CU_STREAM_MEM_OP_WRITE_VALUE_64;
  step.writeValue.address = word;
  return step;
}

// One call costs the thread and the GPU less than two.
void queue_both(CUstream stream, std::array<CUstreamBatchMemOpParams, 2> steps) {
  cuda().stream_batch_mem_op(stream, 2, steps.data(), 0);
}

void note_fault(CUstream /*stream*/, CUresult result, void* has_faulted) {
  if (driver::is_sticky(result)) *static_cast<std::atomic<bool>*>(has_faulted) = true;
}

}  // namespace

ContextMapping::ContextMapping(std::uint64_t context_id, int table_fd, const proto::Layout& layout)
    : context_id_(context_id) {
  const CUdevice device = driver::current_device();
  driver::require(device, driver::Capability::stream_values);
  gpu_ = driver::uuid_of(device);

  auto completed =
      support::map_shared(table_fd, layout.completed_offset(), proto::Layout::region(layout.events));
  completed_ = std::make_unique<PinnedMapping>(completed);
  if (layout.has_gates) {
    auto gates = support::map_shared(table_fd, layout.gate_offset(), layout.gate_bytes());
    gates_ = std::make_unique<PinnedMapping>(gates);
  }
  auto markers = support::map_anonymous(kMarkers * sizeof(proto::Word));
  markers_ = {static_cast<proto::Word*>(markers.get_address()), kMarkers};
  marker_memory_ = std::make_unique<PinnedMapping>(markers);
  if (is_primary()) return;
  has_faulted_ = new std::atomic(false);
  support::leak_on_purpose(has_faulted_);
}

driver::Fate ContextMapping::examine() {
  const bool has_faulted = has_faulted_ != nullptr && *has_faulted_;
  const driver::Fate fate =
      has_faulted ? driver::Fate::faulted : completed_->registration().fate_of_context();
  if (fate != driver::Fate::alive) lost_ = true;
  return fate;
}

// Unlike a host function, a callback runs after a fault too.
void ContextMapping::watch_for_fault(CUstream stream) const noexcept {
  if (has_faulted_ == nullptr) return;
  const CUresult queued =
      driver::loaded_cuda().stream_add_callback.unchecked(stream, note_fault, has_faulted_, 0);
  note_fault(stream, queued, has_faulted_);
}

void ContextMapping::wait_for_word(CUstream stream, std::uint32_t slot, std::uint64_t value,
                                   GateWait gate) const {
  queue_both(stream,
             {waiting_for(completed_word(slot), value), waiting_for(gate_word(gate.holder), gate.value)});
}

bool ContextMapping::wait_for_event(CUstream stream, CUevent event, std::uint64_t opening, GateWait gate) {
  for (std::size_t tried = 0; tried < kMarkers; ++tried) {
    const std::size_t index = next_marker_.fetch_add(1, std::memory_order_relaxed) % kMarkers;
    std::uint64_t free = 0;
    if (!markers_[index].compare_exchange_strong(free, opening)) continue;
    try {
      cuda().stream_wait_event(stream, event, 0);
      queue_both(stream, {waiting_for(gate_word(gate.holder), gate.value),
                          clearing(marker_memory_->device_address() + index * sizeof(proto::Word))});
    } catch (const CudaError&) {
      markers_[index] = 0;
      throw;
    }
    return true;
  }
  return false;
}

bool ContextMapping::has_queued_wait(std::uint64_t opening) const {
  return !lost_ && std::any_of(markers_.begin(), markers_.end(),
                               [&](const proto::Word& marker) { return marker == opening; });
}

const driver::ClockKernel& ContextMapping::clock_kernel() {
  const std::lock_guard lock(loading_);
  if (clock_kernel_) return *clock_kernel_;
  const driver::ContextScope scope(context_);
  return clock_kernel_.emplace();
}

ContextMappings::~ContextMappings() {
  if (mappings_->begin() != mappings_->end())
    DeferredDeleter::get().dispose(std::move(mappings_), DeferredDeleter::kAnyContext);
}

ContextMapping& ContextMappings::of(CUcontext context) {
  const auto has_id = [](std::uint64_t id) {
    return [id](const ContextMapping& known) { return known.context_id() == id; };
  };
  if (ContextMapping* known = mappings_->find(has_id(driver::id_of(context)))) return *known;
  context = driver::base_of(context);
  const std::uint64_t id = driver::id_of(context);
  if (ContextMapping* known = mappings_->find(has_id(id))) return *known;
  const driver::ContextScope scope(context);
  const std::lock_guard lock(adding_);  // destroying a spare one would wait for every stream
  return mappings_->find_or_add(
      has_id(id), [&] { return ContextMapping(id, session_.table_fd(), session_.table().layout()); });
}

void ContextMappings::after_streams(std::function<void(Drained)> then) const {
  // The last context to drain drops the last share of the outcome. The session keeps the mappings until then.
  const auto finish = [session = session_.shared_from_this(), then = std::move(then)](const auto* last) {
    then(*last);
    delete last;
  };
  const std::shared_ptr<std::atomic<Drained>> outcome(new std::atomic(Drained::wholly), finish);
  const auto drain = [outcome](const ContextMapping* mapping) {
    if (!mapping->drain()) *outcome = Drained::partly;
  };
  for (ContextMapping& mapping : *mappings_)
    DeferredDeleter::get().dispose(std::shared_ptr<ContextMapping>(&mapping, drain), mapping.context_id());
}

}  // namespace cuev::detail
