#include "client/interrupts.hpp"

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

InterruptScope::~InterruptScope() { innermost = outer_; }

bool detail::Interrupts::wanted() { return innermost != nullptr; }

void detail::Interrupts::check(support::Clock::time_point now) {
  if (innermost == nullptr || now < innermost->next_check_) return;
  // A wait inside the check must not run the check again.
  struct Suspended {
    InterruptScope* scope = std::exchange(innermost, nullptr);
    ~Suspended() { innermost = scope; }
  } const suspended;
  suspended.scope->next_check_ = now + kInterval;
  suspended.scope->check_();
}

}  // namespace cuev
