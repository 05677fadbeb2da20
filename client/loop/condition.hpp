#pragma once

#include "client/event/core/event_core.hpp"
#include "client/event/core/wait_report.hpp"
#include "client/process/fork.hpp"

namespace cuev::detail {

// What a `Waitable` points to.
class Condition {
 public:
  Condition() = default;
  Condition(const Condition&) = delete;
  Condition& operator=(const Condition&) = delete;
  virtual ~Condition() = default;

  // None if it is ready. Without `may_wait` it never blocks, even behind another thread's driver call.
  virtual std::optional<WaitDependency> dependency(bool may_wait) = 0;

  // As `Waitable::query`.
  virtual bool query() { return !dependency(true); }

  // Its event, or one of its channel's or its queue's.
  [[nodiscard]] virtual EventCore& home() const = 0;

  // Whether this is a forked child's copy, whose locks and openings are the parent's.
  [[nodiscard]] bool inherited() const { return generation_.is_inherited(); }

 private:
  ForkGeneration generation_;
};

}  // namespace cuev::detail
