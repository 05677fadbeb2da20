#pragma once

#include <memory>

#include "client/event/open_event.hpp"

namespace cuev::detail {

// Closes an event at the end of its scope. Dropping the pointer alone would leave it open.
class OwnedEvent {
 public:
  explicit OwnedEvent(std::shared_ptr<OpenEvent> event) : event_(std::move(event)) {}
  OwnedEvent(const OwnedEvent&) = delete;
  OwnedEvent& operator=(const OwnedEvent&) = delete;
  ~OwnedEvent() { event_->close(); }

  OpenEvent& operator*() const { return *event_; }
  OpenEvent* operator->() const { return event_.get(); }

 private:
  std::shared_ptr<OpenEvent> event_;
};

}  // namespace cuev::detail
