#include "client/wait/interrupts.hpp"

#include <cuev/errors.hpp>
#include <utility>

namespace cuev {
namespace {

thread_local InterruptScope* innermost = nullptr;

}  // namespace

InterruptScope::InterruptScope(std::function<void()> check) : check_(std::move(check)), outer_(innermost) {
  if (!check_) throw InvalidArgument("an InterruptScope needs a function to call");
  innermost = this;
}

InterruptScope::InterruptScope(std::stop_token stop) : stop_(std::move(stop)), outer_(innermost) {
  innermost = this;
}

InterruptScope::~InterruptScope() { innermost = outer_; }

bool detail::Interrupts::wanted() { return innermost != nullptr; }

std::stop_token detail::Interrupts::stop_token() {
  return innermost != nullptr ? innermost->stop_ : std::stop_token();
}

void detail::Interrupts::check_stop() {
  if (innermost != nullptr && innermost->stop_.stop_requested())
    throw Cancelled("the wait was cancelled by its stop token");
}

void detail::Interrupts::check(support::Clock::time_point now, When when) {
  check_stop();
  if (const auto check = library_check.load()) check();
  if (innermost == nullptr || !innermost->check_) return;
  if (when == When::if_due && now < innermost->next_check_) return;
  // A wait inside the check must not run the check again.
  struct Suspended {
    InterruptScope* scope = std::exchange(innermost, nullptr);
    ~Suspended() { innermost = scope; }
  } const suspended;
  suspended.scope->next_check_ = now + kInterval;
  suspended.scope->check_();
}

}  // namespace cuev
