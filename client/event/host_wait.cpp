#include "client/event/host_wait.hpp"

#include <optional>
#include <stop_token>

#include "client/base/cpu_relax.hpp"
#include "client/event/core/event_ended.hpp"
#include "client/event/core/event_errors.hpp"
#include "client/event/core/wait_report.hpp"
#include "client/trace/trace_scope.hpp"
#include "client/wait/interrupts.hpp"

namespace cuev::detail {
namespace {

enum class WaitStatus : std::uint8_t { pending, reached, ended, closed, cut_off, timed_out };

struct WaitOutcome {
  std::uint64_t completed = 0;
  WaitStatus status = WaitStatus::pending;
  proto::Health health = proto::Health::open;

  [[nodiscard]] bool is_pending() const { return status == WaitStatus::pending; }
};

// Once the opening is closed the slot may be another event's, so that check follows the reading.
inline WaitOutcome look(const EventCore& event, std::uint64_t ticket, Stage stage) {
  const auto [completed, health] = event.state().observe();
  if (event.closed()) return {.status = WaitStatus::closed};
  if (completed >= ticket) return {completed, WaitStatus::reached};
  if (health != proto::Health::open) return {completed, WaitStatus::ended, health};
  if (stage == Stage::issued && event.state().issued() >= ticket) return {completed, WaitStatus::reached};
  return {};
}

// It only reads, and so needs no `CallGuard`.
inline WaitOutcome spin(const EventCore& event, std::uint64_t ticket, Stage stage, const Backoff& backoff) {
  for (int looks = backoff.looks_this_round(); looks > 0; --looks) {
    if (const WaitOutcome outcome = look(event, ticket, stage); !outcome.is_pending()) return outcome;
    relax_cpu();
  }
  return {};
}

void sleep_until_issued(const EventCore& event, std::uint64_t ticket, const Backoff& backoff) {
  const std::uint32_t epoch = event.state().announce_sleep();
  const std::stop_callback waker(Interrupts::stop_token(), [&] { event.state().wake(); });
  if (look(event, ticket, Stage::issued).is_pending() && !event.is_cut_off() && !backoff.is_cut_short())
    event.state().sleep(epoch, backoff.longest_sleep());
}

// Throws only what an interrupt check does.
WaitOutcome wait_for_outcome(EventCore& event, std::uint64_t ticket, Stage stage, Backoff& backoff) {
  WaitReport report(event, {ticket});
  for (;;) {
    if (const WaitOutcome outcome = spin(event, ticket, stage, backoff); !outcome.is_pending())
      return outcome;
    // One more look follows these, so that neither hides a ticket that came before it.
    const bool is_cut_off = event.is_cut_off();
    const bool in_time = backoff.advance();
    if (const WaitOutcome outcome = look(event, ticket, stage); !outcome.is_pending()) return outcome;
    if (is_cut_off) return {.status = WaitStatus::cut_off};
    if (!in_time) return {.status = WaitStatus::timed_out};

    if (backoff.spinning()) {
      if (backoff.waited() > kLongSpin) report.refresh(backoff);
      if (event.state().issued() < ticket) backoff.yield();
      continue;
    }
    report.refresh(backoff);
    if (event.state().issued() < ticket) {
      sleep_until_issued(event, ticket, backoff);
    } else if (stage == Stage::completed) {
      backoff.nap();
    }
  }
}

inline WaitOutcome spin_then_wait(EventCore& event, std::uint64_t ticket, Stage stage, Backoff& backoff) {
  if (const WaitOutcome outcome = spin(event, ticket, stage, backoff); !outcome.is_pending()) return outcome;
  const CallGuard call(event, std::nothrow);
  if (event.closed()) return {.status = WaitStatus::closed};
  return wait_for_outcome(event, ticket, stage, backoff);
}

[[noreturn]] void throw_outcome(const EventCore& event, std::uint64_t ticket, WaitOutcome outcome,
                                std::chrono::nanoseconds timeout = {}) {
  if (outcome.status == WaitStatus::closed) event.throw_closed();
  if (outcome.status == WaitStatus::cut_off) throw_daemon_lost(event);
  if (outcome.status == WaitStatus::timed_out) throw_timeout(event, ticket, timeout);
  throw_ended(event, ticket, outcome.health);
}

}  // namespace

bool query_ticket(EventCore& event, std::uint64_t ticket) {
  if (event.completed() >= ticket) return true;
  if (event.holder().has_waited.load(std::memory_order_relaxed) == 0) {
    const CallGuard call(event);
    event.holder().has_waited = 1;
  }
  const bool is_cut_off = event.is_cut_off();  // first, so that it hides no ticket that came before it
  const WaitOutcome outcome = look(event, ticket, Stage::completed);
  if (outcome.status == WaitStatus::reached) return true;
  if (!outcome.is_pending()) throw_outcome(event, ticket, outcome);
  if (is_cut_off) throw_daemon_lost(event);
  return false;
}

std::uint64_t synchronize_ticket(EventCore& event, std::uint64_t ticket, Backoff backoff) {
  TraceScope trace(event.sinks(), TraceScope::Kind::wait, "synchronize", ticket);
  const WaitOutcome outcome = spin_then_wait(event, ticket, Stage::completed, backoff);
  if (outcome.status != WaitStatus::reached) throw_outcome(event, ticket, outcome, backoff.timeout());
  trace.succeed();
  return outcome.completed;
}

std::uint64_t wait_for_ticket(EventCore& event, std::uint64_t ticket, Stage stage, Backoff& backoff) {
  const WaitOutcome outcome = wait_for_outcome(event, ticket, stage, backoff);
  if (outcome.status != WaitStatus::reached) throw_outcome(event, ticket, outcome, backoff.timeout());
  return outcome.completed;
}

bool wait_quietly(EventCore& event, std::uint64_t ticket, Stage stage, Backoff& backoff) {
  std::optional<TraceScope> trace;
  if (event.sinks().present && backoff.timeout().count() != 0)
    trace.emplace(event.sinks(), TraceScope::Kind::wait, "wait", ticket);
  WaitOutcome outcome;
  try {
    outcome = spin_then_wait(event, ticket, stage, backoff);
  } catch (const EventEnded& ended) {
    // The interrupt check throws this for a stream wait that the thread queued earlier.
    if (ended.event != event.event_id()) throw;
    return true;
  }
  if (trace && outcome.status == WaitStatus::reached) trace->succeed();
  if (outcome.status == WaitStatus::cut_off ||
      (outcome.health == proto::Health::orphaned && event.is_cut_off()))
    throw_outcome(event, ticket, outcome);
  return outcome.status != WaitStatus::timed_out;
}

}  // namespace cuev::detail
