#pragma once

#include <optional>

#include "client/event/core/context_mapping.hpp"
#include "client/event/core/event_core.hpp"
#include "driver/context.hpp"

namespace cuev::detail {

// Checks that a stream can be used with an event, and makes its context current for the length of a call.
class StreamScope {
 public:
  StreamScope(const EventCore& event, CUstream stream);

  [[nodiscard]] ContextMapping& mapping() const { return *mapping_; }

  // Whether the stream's context is the one in which an `ipc` event is opened.
  [[nodiscard]] bool is_home_of(const EventCore& event) const {
    return mapping_->is_primary() && mapping_->gpu() == event.gpu();
  }

 private:
  CUcontext find_context(const EventCore& event, CUstream stream);

  std::optional<driver::PrimaryContext> retained_;
  CUcontext context_;
  driver::ContextScope current_;
  ContextMapping* mapping_ = nullptr;
};

inline void check_stream(const EventCore& event, CUstream stream) { const StreamScope scope(event, stream); }

}  // namespace cuev::detail
