#include <cuev/waitable.hpp>

#include <fmt/format.h>
#include "client/channel/consumer_state.hpp"
#include "client/channel/producer_state.hpp"
#include "client/handle.hpp"
#include "client/interrupts.hpp"
#include "client/loop/condition.hpp"
#include "client/warnings.hpp"
#include "proto/futex.hpp"

namespace cuev {
namespace {

using detail::Condition;
using detail::EventHold;
using detail::Need;
using detail::Pacer;
using detail::Poller;
using Conditions = std::vector<std::shared_ptr<Condition>>;

class TicketCondition : public Condition {
 public:
  TicketCondition(EventHold& event, std::optional<Ticket> ticket)
      : event_(event.shared_from_this()), ticket_(event.resolve(ticket)) {}

  std::optional<Need> need(bool /*may_wait*/) override {
    if (event_->has_answer_for(ticket_)) return std::nullopt;
    return Need{event_, {ticket_}, true};
  }
  bool query() override {
    return detail::telling([&] { return event_->query(ticket_); });
  }
  [[nodiscard]] EventHold& home() const override { return *event_; }

 private:
  std::shared_ptr<EventHold> event_;
  std::uint64_t ticket_;
};

template <class State>
class EndCondition : public Condition {
 public:
  EndCondition(std::shared_ptr<State> end, const char* role, StreamOrHost stream)
      : end_(std::move(end)), on_host_(stream.is_host()) {
    if (!end_) throw Closed("this object has been moved from; use the one that it was moved to");
    end_->channel().require_ours(role);
  }

  std::optional<Need> need(bool may_wait) override { return end_->need(on_host_, may_wait); }
  [[nodiscard]] EventHold& home() const override { return end_->ready(); }

 private:
  std::shared_ptr<State> end_;
  bool on_host_;
};

// In a forked child it is never destroyed, which could reach the parent's session and CUDA.
std::shared_ptr<Condition> share(Condition* condition) {
  return {condition, [](Condition* unused) {
            if (unused->inherited()) return support::keep_for_good(unused);
            delete unused;
          }};
}

Condition& ours(const std::shared_ptr<Condition>& condition) {
  if (!condition->inherited()) return *condition;
  throw Closed(
      "this wait came through a fork, and stays with the parent; make another from the event or the end");
}

std::optional<std::size_t> first_ready(const Conditions& conditions) {
  const auto found =
      std::ranges::find_if(conditions, [](const auto& condition) { return ours(condition).query(); });
  return found != conditions.end() ? std::optional<std::size_t>(found - conditions.begin()) : std::nullopt;
}

std::string explain(const Conditions& conditions) {
  const std::optional<Need> need = conditions.front()->need(true);
  if (need && !need->event->described_wait().empty()) return need->event->explain(need->wish);
  return fmt::format("any of {} tickets or channels{}", conditions.size(),
                     need ? ", the first being " + need->event->explain(need->wish) : "");
}

// Returns false when the time is up.
bool sleep_until_one_fires(const Conditions& conditions, Pacer& pacer) {
  const auto fired = std::make_shared<proto::HalfWord>(0);
  const auto fire = [fired] {
    if (fired->exchange(1) == 0) proto::wake_all_on(*fired);
  };
  std::vector<std::shared_ptr<void>> watches;
  for (const auto& condition : conditions) {
    watches.push_back(condition->home().poller().watch(condition, fire, Poller::Logging::by_the_caller));
  }
  const std::stop_callback waker(detail::Interrupts::stop_token(), fire);
  while (*fired == 0 && pacer.advance()) {
    if (pacer.is_newly_overdue()) detail::warn_of_long_wait(explain(conditions));
    proto::sleep_on(*fired, 0, pacer.longest_sleep());
  }
  return *fired != 0;
}

}  // namespace

Waitable::Waitable(const SharedEvent& event, std::optional<Ticket> ticket)
    : condition_(share(new TicketCondition(detail::Handle<EventHold>::of(event.handle_).usable(), ticket))) {}

Waitable::Waitable(const Consumer& consumer, StreamOrHost stream)
    : condition_(share(new EndCondition(consumer.state_, "consumer", stream))) {}

Waitable::Waitable(const Producer& producer, StreamOrHost stream)
    : condition_(share(new EndCondition(producer.state_, "producer", stream))) {}

bool Waitable::query() const { return ours(condition_).query(); }

Subscription Waitable::on_ready(std::function<void()> callback) const {
  if (!callback) throw InvalidArgument("on_ready needs a callback");
  return Subscription(
      ours(condition_).home().poller().watch(condition_, std::move(callback), Poller::Logging::when_overdue));
}

std::size_t wait_any(std::span<const Waitable> waitables, Timeout timeout) {
  if (waitables.empty()) throw InvalidArgument("wait_any has nothing to wait for; pass at least one");
  Conditions conditions;
  conditions.reserve(waitables.size());
  for (const Waitable& waitable : waitables) conditions.push_back(waitable.condition_);

  Pacer pacer(timeout, WaitPolicy::sleep);
  for (bool in_time = true;;) {
    if (const auto index = first_ready(conditions)) return *index;
    if (!in_time) {
      throw TimeoutError(
          fmt::format("timed out after {:g} s waiting for {}; see `cuevctl why`, or allow longer",
                      support::seconds(pacer.timeout()), explain(conditions)));
    }
    in_time = pacer.advance();
    if (in_time && pacer.spinning()) {
      pacer.give_way();
    } else if (in_time) {
      in_time = sleep_until_one_fires(conditions, pacer);
    }
  }
}

}  // namespace cuev
