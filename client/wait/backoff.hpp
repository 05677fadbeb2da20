#pragma once

#include <cuev/timeout.hpp>
#include <functional>
#include <optional>

#include "support/deadline.hpp"

namespace cuev::detail {

// Decides how one call passes the time: when to stop spinning, how long to nap, and when to give up.
// It reads the clock only once a wait has outlasted the first few looks.
class Backoff {
 public:
  Backoff(Timeout timeout, WaitPolicy policy) : timeout_(timeout.duration()), policy_(policy) {}

  // How often to look at the state before the next `advance`. After a nap, more looks only burn CPU.
  [[nodiscard]] int looks_this_round() const {
    return timeout_.count() == 0 || napped_ ? 0 : core_is_shared ? 1 : 32;
  }

  [[nodiscard]] std::chrono::nanoseconds timeout() const { return timeout_; }
  [[nodiscard]] bool is_endless() const { return timeout_ == Timeout{}.duration(); }
  [[nodiscard]] support::Clock::time_point started() const { return start_.value_or(now_); }
  [[nodiscard]] std::chrono::nanoseconds waited() const { return now_ - started(); }

  // Reads the clock. Returns false when the time is up. Throws what an interrupt check throws.
  bool advance();

  // While the scope lives, the time also counts as up when `condition` holds. Whoever brings that about must
  // wake the sleepers, or it shows only within a second.
  class Until {
   public:
    Until(Backoff& backoff, std::function<bool()> condition)
        : backoff_(backoff), condition_(std::move(condition)) {
      backoff.until_ = &condition_;
    }
    Until(const Until&) = delete;
    Until& operator=(const Until&) = delete;
    ~Until() { backoff_.until_ = nullptr; }

   private:
    Backoff& backoff_;
    std::function<bool()> condition_;
  };

  [[nodiscard]] bool is_cut_short() const { return until_ != nullptr && (*until_)(); }

  // For a call that is about to do what cannot be undone. An interrupt that came during its wait must end it
  // now, and not just after.
  void check_for_interrupt() const;

  // True once, when the wait has lasted long enough to be logged.
  [[nodiscard]] bool is_newly_overdue();

  // Whether the first, short spin is still on.
  [[nodiscard]] bool spinning() const;

  // Part of a spin for a change that another thread must make. With more threads than cores, that one may be
  // waiting for this very core.
  void yield();

  // How long a sleep that somebody will end may last.
  [[nodiscard]] std::chrono::nanoseconds longest_sleep() const;

  // Passes a little time, for a change that wakes nobody. The longer that takes, the longer the nap.
  void nap();

 private:
  // Whether another thread took the core when this one last gave way.
  [[gnu::tls_model("initial-exec")]] static inline thread_local bool core_is_shared = false;

  std::chrono::nanoseconds timeout_;
  WaitPolicy policy_;
  const std::function<bool()>* until_ = nullptr;
  bool napped_ = false;
  bool overdue_ = false;
  support::Clock::time_point now_;
  std::optional<support::Clock::time_point> start_;
  std::optional<support::Clock::time_point> first_nap_;
};

}  // namespace cuev::detail
