// How a long wait shows from outside: in the table, where cuevctl and the other holders see it, and in the
// log.
#pragma once

#include <exception>
#include <memory>
#include <optional>

#include "client/event/core/event_core.hpp"
#include "client/trace/trace_scope.hpp"
#include "client/wait/backoff.hpp"

namespace cuev::detail {

// Needs a `CallGuard`. Of several waits on one opening, a thread's shows before a loop's, and then the
// oldest.
class WaitReport {
 public:
  WaitReport(EventCore& event, WaitTarget target, bool in_loop = false)
      : event_(event), target_(target), in_loop_(in_loop) {
    event.holder().has_waited.store(1, std::memory_order_relaxed);
  }
  WaitReport(const WaitReport&) = delete;
  WaitReport& operator=(const WaitReport&) = delete;
  ~WaitReport() {
    if (since_) withdraw();
  }

  // Call it now and then, since another wait's end takes this one out of the table.
  void show(support::Clock::time_point started);
  // The same, and logs the wait once it is overdue.
  void refresh(Backoff& backoff);

 private:
  void withdraw();

  EventCore& event_;
  WaitTarget target_;
  bool in_loop_;
  bool shown_ = false;
  std::optional<std::uint32_t> since_;
};

// What holds up a wait that a channel or an event loop makes, outside the event's own calls.
struct WaitDependency {
  std::shared_ptr<EventCore> event;  // null if that cannot be told just now
  WaitTarget target = {};
  bool is_announced = false;  // nothing but a change of that event can end it
  Stage stage = Stage::completed;

  bool operator==(const WaitDependency&) const = default;
};

// Reports and traces such a wait, for as long as its dependency stays the same. On a closed event it does
// nothing.
class ExternalWait {
 public:
  ExternalWait(WaitDependency dependency, const char* action, bool in_loop);
  ExternalWait(const ExternalWait&) = delete;
  ExternalWait& operator=(const ExternalWait&) = delete;
  ~ExternalWait();

  [[nodiscard]] const WaitDependency& dependency() const { return dependency_; }
  // Whether the event was open, so that its slot and holder entry stay its own.
  [[nodiscard]] bool is_kept() const { return report_.has_value(); }

  void show(support::Clock::time_point started);
  void refresh(Backoff& backoff);

 private:
  WaitDependency dependency_;
  CallGuard call_;
  TraceScope trace_;
  std::optional<WaitReport> report_;
  int exceptions_at_start_ = std::uncaught_exceptions();
};

}  // namespace cuev::detail
