// What a channel remembers of a stream, in ways that survive a device reset.
#pragma once

#include <cuev/event.hpp>
#include <cuev/stream.hpp>
#include <memory>
#include <optional>

#include "driver/context.hpp"

namespace cuev::detail {

// One life of a stream's context. A device reset ends it, with its streams and events, once their work is
// over.
class ContextLife {
 public:
  ContextLife() = default;
  explicit ContextLife(CUcontext context)
      : context_(context), id_(context != nullptr ? driver::id_of(context) : 0) {}

  [[nodiscard]] CUcontext context() const { return context_; }
  [[nodiscard]] std::uint64_t id() const { return id_; }

  // A fault does not end it.
  [[nodiscard]] bool is_over() const noexcept;

 private:
  CUcontext context_ = nullptr;
  std::uint64_t id_ = 0;
};

// A stream as a call was given it, for a destructor to use. A default stream means nothing without its
// context. After a reset, the host stands in for it.
class RememberedStream {
 public:
  RememberedStream() = default;
  explicit RememberedStream(StreamOrHost stream)
      : stream_(stream), life_(stream.is_host() ? nullptr : driver::context_of(stream.stream().get())) {}

  template <class Call>
  void use(const Call& call) const {
    if (life_.is_over()) return call(StreamOrHost(host));
    std::optional<driver::ContextScope> scope;
    if (life_.context() != nullptr) scope.emplace(life_.context());
    call(stream_);
  }

 private:
  StreamOrHost stream_ = host;
  ContextLife life_;
};

// A point in a stream. After a reset it counts as reached.
class StreamPoint {
 public:
  explicit StreamPoint(Stream stream);

  [[nodiscard]] bool was_reset() const { return life_.is_over(); }
  [[nodiscard]] bool query() const { return was_reset() || event_.query(); }
  [[nodiscard]] std::optional<Device> device() const { return event_.device(); }
  void block(Stream stream) const {
    if (!was_reset()) event_.block(stream);
  }

 private:
  Event event_;
  ContextLife life_;
};

// Null for the host, whose work is already done.
using StreamPointPtr = std::shared_ptr<const StreamPoint>;

StreamPointPtr point_in(StreamOrHost stream);

}  // namespace cuev::detail
