#include "client/context_view.hpp"

#include <sys/mman.h>

#include <algorithm>

#include "client/process.hpp"
#include "driver/gpus.hpp"
#include "support/for_good.hpp"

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

PinnedMapping::PinnedMapping(support::Mapping& mapping)
    : mapping_(std::make_unique<Share>(std::make_shared<support::Mapping>())),
      registration_(mapping.get_address(), mapping.get_size()) {
  (*mapping_)->swap(mapping);
  Process::finish_before_cuda_exits();
}

PinnedMapping::PinnedMapping(const std::shared_ptr<support::Mapping>& mapping)
    : mapping_(std::make_unique<Share>(mapping)), registration_(mapping->get_address(), mapping->get_size()) {
  // A forked child must find it mapped, whatever the driver has advised. A fork never moves shared pages.
  ::madvise(mapping->get_address(), mapping->get_size(), MADV_DOFORK);
  Process::finish_before_cuda_exits();
}

PinnedMapping::~PinnedMapping() {
  if (!in_primary_context()) support::keep_for_good(mapping_.release());
}

ContextView::ContextView(std::uint64_t context_id, int table_fd, const proto::Layout& layout)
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
  support::keep_for_good(has_faulted_);
}

driver::Fate ContextView::examine() {
  const bool has_faulted = has_faulted_ != nullptr && *has_faulted_;
  const driver::Fate fate =
      has_faulted ? driver::Fate::faulted : completed_->registration().fate_of_context();
  if (fate != driver::Fate::alive) lost_ = true;
  return fate;
}

// Unlike a host function, a callback runs after a fault too.
void ContextView::watch_for_fault(CUstream stream) const noexcept {
  if (has_faulted_ == nullptr) return;
  const CUresult queued =
      driver::loaded_cuda().stream_add_callback.unchecked(stream, note_fault, has_faulted_, 0);
  note_fault(stream, queued, has_faulted_);
}

void ContextView::wait_for_word(CUstream stream, std::uint32_t slot, std::uint64_t value,
                                GateWait gate) const {
  queue_both(stream,
             {waiting_for(completed_word(slot), value), waiting_for(gate_word(gate.holder), gate.value)});
}

bool ContextView::wait_for_event(CUstream stream, CUevent event, std::uint64_t hold, GateWait gate) {
  for (std::size_t tried = 0; tried < kMarkers; ++tried) {
    const std::size_t index = next_marker_.fetch_add(1, std::memory_order_relaxed) % kMarkers;
    std::uint64_t free = 0;
    if (!markers_[index].compare_exchange_strong(free, hold)) continue;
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

bool ContextView::has_queued_wait(std::uint64_t hold) const {
  return !lost_ && std::any_of(markers_.begin(), markers_.end(),
                               [&](const proto::Word& marker) { return marker == hold; });
}

const driver::ClockKernel& ContextView::clock_kernel() {
  const std::lock_guard lock(loading_);
  if (clock_kernel_) return *clock_kernel_;
  const driver::ContextScope scope(context_);
  return clock_kernel_.emplace();
}

ContextViews::~ContextViews() {
  Process::get().janitor().dispose(std::unique_ptr<ContextView>(newest_.load()), Janitor::kAnyContext);
}

ContextView& ContextViews::of(CUcontext context) {
  if (ContextView* view = find(driver::id_of(context))) return *view;
  context = driver::base_of(context);
  const std::uint64_t id = driver::id_of(context);
  if (ContextView* view = find(id)) return *view;
  const driver::ContextScope scope(context);
  const std::lock_guard lock(adding_);
  if (ContextView* view = find(id)) return *view;
  auto view = std::make_unique<ContextView>(id, table_fd_, layout_);
  view->older_.reset(newest_);
  newest_ = view.release();
  return *newest_;
}

void ContextViews::drain(std::function<void(Drained)> then) const {
  const std::shared_ptr<std::atomic<Drained>> outcome(new std::atomic(Drained::wholly),
                                                      [then = std::move(then)](const auto* last) {
                                                        then(*last);
                                                        delete last;
                                                      });
  for (ContextView* view = newest_; view != nullptr; view = view->older_.get()) {
    const auto wait = [outcome](const ContextView* its) {
      if (!its->is_lost() && !its->completed_->registration().drain_context()) *outcome = Drained::partly;
    };
    Process::get().janitor().dispose(std::shared_ptr<ContextView>(view, wait), view->context_id());
  }
}

ContextView* ContextViews::find(std::uint64_t context_id) const {
  ContextView* view = newest_;
  while (view != nullptr && view->context_id() != context_id) view = view->older_.get();
  return view;
}

}  // namespace cuev::detail
