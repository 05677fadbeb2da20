#include "client/event/core/wait_report.hpp"

#include <utility>

#include "client/base/warnings.hpp"
#include "client/event/core/event_errors.hpp"

namespace cuev::detail {
namespace {

// A caller that times out and asks for the same again within this is still in one wait.
constexpr proto::Centiseconds kLongestGapInWait{10};

}  // namespace

void WaitReport::show(support::Clock::time_point started) {
  proto::HolderEntry& holder = event_.holder();
  if (!since_) {
    const LastReportedWait& last = event_.last_reported_wait();
    const std::uint32_t start = proto::moment(started);
    const bool resumes = last.ticket == target_.ticket && start - last.until <= kLongestGapInWait.count();
    since_ = resumes ? last.since.load() : start;
  }
  if (holder.waiting_for.load(std::memory_order_relaxed) != 0 &&
      std::pair(holder.waiting_in_loop != 0, holder.waiting_since.load()) <= std::pair(in_loop_, *since_)) {
    return;
  }
  shown_ = true;
  holder.waiting_since.store(*since_, std::memory_order_relaxed);
  holder.waiting_subject.store(target_.subject, std::memory_order_relaxed);
  holder.waiting_in_loop.store(in_loop_ ? 1 : 0, std::memory_order_relaxed);
  holder.waiting_for = target_.ticket;
}

void WaitReport::refresh(Backoff& backoff) {
  show(backoff.started());
  // A library that describes its waits may make one in slices, where its user asked for no timeout.
  const bool is_overdue_now =
      has_described_waits(event_)
          ? since_ && is_overdue(proto::Centiseconds(proto::moment(support::Clock::now()) - *since_)) &&
                event_.last_reported_wait().logged_since.exchange(*since_) != *since_
          : backoff.is_newly_overdue();
  if (is_overdue_now) warn_of_long_wait(explain_wait(event_, target_));
}

void WaitReport::withdraw() {
  std::uint64_t shown = target_.ticket;
  if (shown_) event_.holder().waiting_for.compare_exchange_strong(shown, 0);
  LastReportedWait& last = event_.last_reported_wait();
  last.since.store(*since_, std::memory_order_relaxed);
  last.until.store(proto::moment(support::Clock::now()), std::memory_order_relaxed);
  last.ticket.store(target_.ticket, std::memory_order_release);
}

ExternalWait::ExternalWait(WaitDependency dependency, const char* action, bool in_loop)
    : dependency_(std::move(dependency)),
      call_(*dependency_.event, std::nothrow),
      trace_(dependency_.event->sinks(), in_loop ? TraceScope::Kind::wait_in_loop : TraceScope::Kind::wait,
             action, dependency_.target.subject == proto::Subject::ticket ? dependency_.target.ticket : 0) {
  if (!dependency_.event->closed()) report_.emplace(*dependency_.event, dependency_.target, in_loop);
}

ExternalWait::~ExternalWait() {
  if (!is_kept() || !dependency_.event->sinks().present) return;
  const proto::EventState& state = dependency_.event->state();
  const std::uint64_t reached =
      dependency_.stage == Stage::issued ? state.issued() : state.observe().completed;
  if (dependency_.target.subject == proto::Subject::ticket
          ? reached >= dependency_.target.ticket
          : std::uncaught_exceptions() == exceptions_at_start_) {
    trace_.succeed();
  }
}

void ExternalWait::show(support::Clock::time_point started) {
  if (report_) report_->show(started);
}

void ExternalWait::refresh(Backoff& backoff) {
  if (report_) report_->refresh(backoff);
}

}  // namespace cuev::detail
