#pragma once

#include <cuev/event.hpp>

#include "client/event_hold.hpp"

namespace cuev::detail {

// A stream as a call was given it, for a destructor to use. A default stream means nothing without its
// context.
class RememberedStream {
 public:
  RememberedStream() = default;
  explicit RememberedStream(StreamOrHost stream)
      : stream_(stream), context_(stream.is_host() ? nullptr : driver::context_of(stream.stream().get())) {}

  template <class Call>
  void use(const Call& call) const {
    std::optional<driver::ContextScope> scope;
    if (context_ != nullptr) scope.emplace(context_);
    call(stream_);
  }

 private:
  StreamOrHost stream_ = host;
  CUcontext context_ = nullptr;
};

// A point in a stream; null for the host, whose work is already done.
using Mark = std::shared_ptr<const Event>;

Mark mark(StreamOrHost stream);

// Records on a channel's event and never waits. What the calling thread cannot record at once goes to a
// stream of the recorder's own: a record that was put off, or the host's on an `ipc` event or behind a
// pending one. For one thread at a time.
class Recorder {
 public:
  explicit Recorder(EventHold& event) : event_(event) {}
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;
  ~Recorder();

  void record(StreamOrHost stream);

  // For a record that must wait its turn. Throws what `record` would for this stream.
  [[nodiscard]] Mark put_off(StreamOrHost stream) const;
  void record(const Mark& mark);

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

  EventHold& event_;
  std::uint64_t last_on_a_stream_ = 0;  // 0 once it is known to have completed
  std::shared_ptr<SideStream> side_;
  std::exception_ptr failure_;
};

}  // namespace cuev::detail
