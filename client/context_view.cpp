#include "client/context_view.hpp"

#include <algorithm>

#include "client/process.hpp"
#include "driver/gpus.hpp"
#include "support/for_good.hpp"

namespace cuev::detail {
namespace {

using driver::cuda;

constexpr std::size_t kMarkers = 4096;

}  // namespace

PinnedMapping::PinnedMapping(support::Mapping& mapping)
    : mapping_(std::make_unique<support::Mapping>()),
      registration_(mapping.get_address(), mapping.get_size()) {
  mapping_->swap(mapping);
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
  auto markers = support::map_anonymous(kMarkers * sizeof(proto::Word));
  markers_ = {static_cast<proto::Word*>(markers.get_address()), kMarkers};
  marker_memory_ = std::make_unique<PinnedMapping>(markers);
}

driver::Fate ContextView::examine() {
  const driver::Fate fate = completed_->registration().fate_of_context();
  if (fate != driver::Fate::alive) lost_ = true;
  return fate;
}

bool ContextView::wait_for_event(CUstream stream, CUevent event, std::uint64_t hold) {
  for (std::size_t tried = 0; tried < kMarkers; ++tried) {
    const std::size_t index = next_marker_.fetch_add(1, std::memory_order_relaxed) % kMarkers;
    std::uint64_t free = 0;
    if (!markers_[index].compare_exchange_strong(free, hold)) continue;
    try {
      cuda().stream_wait_event(stream, event, 0);
      cuda().stream_write_value(stream, marker_memory_->device_address() + index * sizeof(proto::Word), 0, 0);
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
  return clock_kernel_ ? *clock_kernel_ : clock_kernel_.emplace();
}

ContextViews::~ContextViews() {
  Process::get().janitor().dispose(std::unique_ptr<ContextView>(newest_.load()));
}

ContextView& ContextViews::of(CUcontext context) {
  const std::uint64_t id = driver::id_of(context);
  if (ContextView* view = find(id)) return *view;
  const std::lock_guard lock(adding_);
  if (ContextView* view = find(id)) return *view;
  auto view = std::make_unique<ContextView>(id, table_fd_, layout_);
  view->older_.reset(newest_);
  newest_ = view.release();
  return *newest_;
}

Drained ContextViews::drain() const {
  Drained drained = Drained::wholly;
  for (const ContextView* view = newest_; view != nullptr; view = view->older_.get()) {
    if (!view->is_lost() && !view->completed_->registration().drain_context()) drained = Drained::partly;
  }
  return drained;
}

ContextView* ContextViews::find(std::uint64_t context_id) const {
  ContextView* view = newest_;
  while (view != nullptr && view->context_id() != context_id) view = view->older_.get();
  return view;
}

}  // namespace cuev::detail
