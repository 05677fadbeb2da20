#pragma once

#include "client/wait_note.hpp"

namespace cuev::detail {

// What a `Waitable` points to.
class Condition {
 public:
  Condition() = default;
  Condition(const Condition&) = delete;
  Condition& operator=(const Condition&) = delete;
  virtual ~Condition() = default;

  // None if it is ready. Without `may_wait` it never blocks, even behind another thread's driver call.
  virtual std::optional<Need> need(bool may_wait) = 0;

  // As `Waitable::query`.
  virtual bool query() { return !need(true); }

  // Its event, or its channel's `ready` event.
  [[nodiscard]] virtual EventHold& home() const = 0;

  // Whether this is a forked child's copy, whose locks and holds are the parent's.
  [[nodiscard]] bool inherited() const { return depth_ != fork_depth.load(std::memory_order_relaxed); }

 private:
  std::uint32_t depth_ = fork_depth;
};

}  // namespace cuev::detail
