#pragma once

#include "client/channel/channel_wording.hpp"
#include "client/channel/stream_point.hpp"
#include "client/event/open_event.hpp"

namespace cuev::detail {

// Records on a channel's event and never waits. What the calling thread cannot record at once goes to a
// stream of the recorder's own: a record that was deferred, or the host's on an `ipc` event or behind a
// pending one. For one thread at a time.
class OrderedRecorder {
 public:
  OrderedRecorder(OpenEvent& event, const ChannelWording& wording) : event_(event), wording_(wording) {}
  OrderedRecorder(const OrderedRecorder&) = delete;
  OrderedRecorder& operator=(const OrderedRecorder&) = delete;
  ~OrderedRecorder();

  void record(StreamOrHost stream);

  // For a record that must wait its turn. Throws what `record` would for this stream.
  [[nodiscard]] StreamPointPtr defer(StreamOrHost stream) const;
  void record(const StreamPointPtr& point);

  // Throws again what a record with no caller to tell has failed with.
  void check() const {
    if (failure_) std::rethrow_exception(failure_);
  }
  [[nodiscard]] bool failed() const { return failure_ != nullptr; }

  template <class Action>
  void keeping_failure(const Action& action) noexcept {
    try {
      if (!failure_) action();
    } catch (...) {
      failure_ = std::current_exception();
    }
  }

 private:
  class SideStream;

  void record_on(CUstream stream);
  CUstream side_stream(const std::string& gpu);

  OpenEvent& event_;
  const ChannelWording& wording_;
  std::uint64_t last_on_a_stream_ = 0;  // 0 once it is known to have completed
  std::shared_ptr<SideStream> side_;
  std::exception_ptr failure_;
};

}  // namespace cuev::detail
