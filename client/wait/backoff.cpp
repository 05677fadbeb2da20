#include "client/wait/backoff.hpp"

#include <thread>
#include <utility>

#include "client/base/warnings.hpp"
#include "client/wait/interrupts.hpp"

namespace cuev::detail {
namespace {

using namespace std::chrono_literals;

// About what a futex sleep and its wake cost together. It also covers a round trip under MPS.
constexpr auto kFirstSpin = 25us;
// Covers the GPU switching between two contexts. The shortest nap, with the kernel's timer slack, would add a
// third to that.
constexpr auto kPendingSpin = 400us;
// With the slack and the wake-up, just under 1 ms.
constexpr auto kLongestNap = 800us;
// Only a backstop: every change wakes the sleepers.
constexpr auto kLongestSleep = 1s;
// A yield that takes longer has let another thread run.
constexpr auto kLoneYield = 2us;
// Time enough for a few turns on a core that other waiters share.
constexpr auto kSharedSpin = 100us;
// A thread that computes keeps the core for a whole time slice, while a sleeper gets it back when woken. So
// when yields this long are not rare, waits do without them for a while.
constexpr auto kLongYield = 500us;
constexpr std::uint64_t kRareYields = 16;
constexpr auto kShortestRest = 2ms;
constexpr auto kLongestRest = 500ms;

thread_local struct {
  std::uint64_t since_a_long_one = kRareYields;
  std::chrono::milliseconds rest{};
  support::Clock::time_point none_until;
} yields;

}  // namespace

bool Backoff::advance() {
  now_ = support::Clock::now();
  if (!start_) start_ = now_;
  if (waited() >= kFirstSpin) Interrupts::check_stop();
  if (waited() >= Interrupts::kInterval) Interrupts::check(now_);
  return waited() < timeout_ && !is_cut_short();
}

void Backoff::check_for_interrupt() const {
  if (waited() >= kFirstSpin) Interrupts::check(now_, Interrupts::When::at_once);
}

bool Backoff::is_newly_overdue() { return is_overdue(waited()) && !std::exchange(overdue_, true); }

bool Backoff::spinning() const {
  return policy_ == WaitPolicy::spin || waited() < (core_is_shared ? kSharedSpin : kFirstSpin);
}

void Backoff::yield() {
  if (policy_ == WaitPolicy::sleep && now_ < yields.none_until) return;
  std::this_thread::yield();
  const auto back = support::Clock::now();
  const std::chrono::nanoseconds away = back - now_;
  core_is_shared = away > kLoneYield && away < kLongYield;
  ++yields.since_a_long_one;
  if (away < kLongYield) return;
  const bool rare = std::exchange(yields.since_a_long_one, 0) > kRareYields;
  yields.rest = rare ? 0ms : std::clamp(4 * yields.rest, kShortestRest, kLongestRest);
  yields.none_until = back + yields.rest;
}

std::chrono::nanoseconds Backoff::longest_sleep() const {
  return support::Deadline(timeout_, started())
      .left(Interrupts::wanted() ? Interrupts::kInterval : kLongestSleep, now_);
}

void Backoff::nap() {
  if (!first_nap_) first_nap_ = now_;
  const std::chrono::nanoseconds pending = now_ - *first_nap_;
  if (pending < kPendingSpin) return;
  napped_ = true;
  std::this_thread::sleep_for(
      std::min<std::chrono::nanoseconds>({pending / 8, kLongestNap, longest_sleep()}));
}

}  // namespace cuev::detail
