#include <cuev/waitable.hpp>

#include "client/base/moved_from.hpp"
#include "client/base/warnings.hpp"
#include "client/channel/consumer_state.hpp"
#include "client/channel/producer_state.hpp"
#include "client/connection/fork_aware_handle.hpp"
#include "client/event/core/event_core.hpp"
#include "client/event/core/event_errors.hpp"
#include "client/event/core/wait_report.hpp"
#include "client/event/host_wait.hpp"
#include "client/event/monitor/broken_wait_monitor.hpp"
#include "client/event/open_event.hpp"
#include "client/loop/condition.hpp"
#include "client/loop/poller.hpp"
#include "client/queue/open_queue.hpp"
#include "client/wait/backoff.hpp"
#include "client/wait/interrupts.hpp"
#include "proto/futex.hpp"
#include "support/format.hpp"
#include "support/never_destroyed.hpp"

namespace cuev {
namespace {

using detail::Backoff;
using detail::Condition;
using detail::EventCore;
using detail::Poller;
using detail::WaitDependency;
using Conditions = std::vector<std::shared_ptr<Condition>>;

class TicketCondition : public Condition {
 public:
  TicketCondition(EventCore& event, std::optional<Ticket> ticket)
      : event_(event.shared_from_this()), ticket_(event.resolve(ticket)) {}

  std::optional<WaitDependency> dependency(bool /*may_wait*/) override {
    if (event_->has_answer_for(ticket_)) return std::nullopt;
    return WaitDependency{event_, {ticket_}, true};
  }
  bool query() override {
    return detail::public_call([&] { return detail::query_ticket(*event_, ticket_); });
  }
  [[nodiscard]] EventCore& home() const override { return *event_; }

 private:
  std::shared_ptr<EventCore> event_;
  std::uint64_t ticket_;
};

template <class State>
class EndCondition : public Condition {
 public:
  EndCondition(std::shared_ptr<State> end, const char* role, StreamOrHost stream)
      : end_(std::move(end)), on_host_(stream.is_host()) {
    detail::unless_moved_from(end_).channel().require_ours(role);
  }

  std::optional<WaitDependency> dependency(bool may_wait) override {
    return end_->dependency(on_host_, may_wait);
  }
  [[nodiscard]] EventCore& home() const override { return end_->ready(); }

 private:
  std::shared_ptr<State> end_;
  bool on_host_;
};

class QueueCondition : public Condition {
 public:
  QueueCondition(detail::OpenQueue& queue, QueueCall call) : queue_(queue.shared_from_this()), call_(call) {
    if (call != QueueCall::put) queue.core().join(detail::QueueCore::Side::consumer);
  }

  std::optional<WaitDependency> dependency(bool may_wait) override {
    return queue_->dependency(call_, may_wait);
  }
  bool query() override {
    detail::public_call([&] { queue_->check_peers(call_); });
    return !dependency(true);
  }
  [[nodiscard]] EventCore& home() const override {
    return queue_->core().event_of(detail::QueueCore::Side::consumer);
  }

 private:
  std::shared_ptr<detail::OpenQueue> queue_;
  QueueCall call_;
};

// In a forked child it is never destroyed, which could reach the parent's session and CUDA.
std::shared_ptr<Condition> share(Condition* condition) {
  return {condition, [](Condition* unused) {
            if (unused->inherited()) return support::leak_on_purpose(unused);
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
  const std::optional<WaitDependency> dependency = conditions.front()->dependency(true);
  if (dependency && has_described_waits(*dependency->event))
    return explain_wait(*dependency->event, dependency->target);
  return support::format(
      "any of {} tickets or channels{}", conditions.size(),
      dependency ? ", the first being " + explain_wait(*dependency->event, dependency->target) : "");
}

// Returns false when the time is up.
bool sleep_until_one_fires(const Conditions& conditions, Backoff& backoff) {
  const auto fired = std::make_shared<proto::HalfWord>(0);
  const auto fire = [fired] {
    if (fired->exchange(1) == 0) proto::wake_all_on(*fired);
  };
  std::vector<std::shared_ptr<void>> watches;
  for (const auto& condition : conditions) {
    watches.push_back(Poller::of(condition->home()).watch(condition, fire, Poller::Logging::by_the_caller));
  }
  const std::stop_callback waker(detail::Interrupts::stop_token(), fire);
  while (*fired == 0 && backoff.advance()) {
    if (backoff.is_newly_overdue()) detail::warn_of_long_wait(explain(conditions));
    proto::sleep_on(*fired, 0, backoff.longest_sleep());
  }
  return *fired != 0;
}

}  // namespace

Waitable::Waitable(const SharedEvent& event, std::optional<Ticket> ticket)
    : condition_(share(new TicketCondition(
          detail::ForkAwareHandle<detail::OpenEvent>::of(event.handle_).usable(), ticket))) {}

Waitable::Waitable(const Consumer& consumer, StreamOrHost stream)
    : condition_(share(new EndCondition(consumer.state_, "consumer", stream))) {}

Waitable::Waitable(const Producer& producer, StreamOrHost stream)
    : condition_(share(new EndCondition(producer.state_, "producer", stream))) {}

Waitable::Waitable(const Queue& queue, QueueCall call)
    : condition_(share(new QueueCondition(
          detail::ForkAwareHandle<detail::OpenQueue>::of(queue.handle_).usable(), call))) {}

bool Waitable::query() const { return ours(condition_).query(); }

Subscription Waitable::on_ready(std::function<void()> callback) const {
  if (!callback) throw InvalidArgument("on_ready needs a callback");
  return Subscription(Poller::of(ours(condition_).home())
                          .watch(condition_, std::move(callback), Poller::Logging::when_overdue));
}

std::size_t wait_any(std::span<const Waitable> waitables, Timeout timeout) {
  if (waitables.empty()) throw InvalidArgument("wait_any has nothing to wait for; pass at least one");
  Conditions conditions;
  conditions.reserve(waitables.size());
  for (const Waitable& waitable : waitables) conditions.push_back(waitable.condition_);

  Backoff backoff(timeout, WaitPolicy::sleep);
  for (bool in_time = true;;) {
    if (const auto index = first_ready(conditions)) return *index;
    if (!in_time) {
      throw TimeoutError(
          support::format("timed out after {:g} s waiting for {}; see `cuevctl why`, or allow longer",
                          support::seconds(backoff.timeout()), explain(conditions)));
    }
    in_time = backoff.advance();
    if (in_time && backoff.spinning()) {
      backoff.yield();
    } else if (in_time) {
      in_time = sleep_until_one_fires(conditions, backoff);
    }
  }
}

}  // namespace cuev
