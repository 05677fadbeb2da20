#pragma once

#include <sys/mman.h>

#include "client/buffer/open_buffer.hpp"

namespace cuev::detail {

// One of a segment's buffers, which closes at the end of its scope. A forked child does not inherit it, and
// so cannot keep its pages.
class SegmentBuffer {
 public:
  explicit SegmentBuffer(OpenResult opened) : buffer_(opened) {}
  SegmentBuffer(const SegmentBuffer&) = delete;
  SegmentBuffer& operator=(const SegmentBuffer&) = delete;
  ~SegmentBuffer() { buffer_.close(); }

  const OpenBuffer* operator->() const { return &buffer_; }

  // On a GPU this starts CUDA.
  std::byte* map() {
    auto* data = static_cast<std::byte*>(buffer_.data());
    if (buffer_.gpu().empty()) ::madvise(data, buffer_.size(), MADV_DONTFORK);
    return data;
  }

  void mark_unused() { buffer_.mark_unused(); }

  void pin() {
    if (was_pinned_) return;  // after a device reset, copies are only slower
    buffer_.pin();
    map();  // pinning undoes the advice
    was_pinned_ = true;
  }

 private:
  OpenBuffer buffer_;
  std::atomic<bool> was_pinned_{false};
};

}  // namespace cuev::detail
