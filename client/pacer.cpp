#include "client/pacer.hpp"

#include <thread>

#include "client/interrupts.hpp"

namespace cuev::detail {
namespace {

using namespace std::chrono_literals;

// About what a futex sleep and its wake cost together.
constexpr auto kFirstSpin = 25us;
// Covers the GPU switching between two contexts. The shortest nap, with the kernel's timer slack, would add a
// third to that.
constexpr auto kPendingSpin = 400us;
// With the slack and the wake-up, just under 1 ms.
constexpr auto kLongestNap = 800us;
// Only a backstop: every change wakes the sleepers.
constexpr auto kLongestSleep = 1s;

}  // namespace

bool Pacer::advance() {
  now_ = support::Clock::now();
  if (!start_) start_ = now_;
  if (waited() >= Interrupts::kInterval) Interrupts::check(now_);
  return waited() < timeout_;
}

bool Pacer::spinning() const { return policy_ == WaitPolicy::spin || waited() < kFirstSpin; }

std::chrono::nanoseconds Pacer::longest_sleep() const {
  return support::Deadline(timeout_, started())
      .left(Interrupts::wanted() ? Interrupts::kInterval : kLongestSleep, now_);
}

void Pacer::nap() {
  if (!first_nap_) first_nap_ = now_;
  const std::chrono::nanoseconds pending = now_ - *first_nap_;
  if (pending < kPendingSpin) return;
  napped_ = true;
  std::this_thread::sleep_for(
      std::min<std::chrono::nanoseconds>({pending / 8, kLongestNap, longest_sleep()}));
}

}  // namespace cuev::detail
