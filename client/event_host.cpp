// What threads do with an event: look, wait and record. None of it needs CUDA.
#include <fmt/format.h>
#include "client/exit_gate.hpp"
#include "client/interrupts.hpp"
#include "client/wait_note.hpp"

namespace cuev::detail {
namespace {

using proto::Health;

constexpr std::chrono::milliseconds kLongSpin{1};

}  // namespace

// A fast GPU can complete a ticket before its recorder has advanced `issued`.
std::uint64_t EventHold::issued() const {
  const std::uint64_t issued = state_.issued();
  return std::max(issued, completed());
}

bool EventHold::query(std::uint64_t wanted) {
  if (observe().completed >= wanted) return true;
  if (holder_.has_waited.load(std::memory_order_relaxed) == 0) {
    const Call call(*this);
    holder_.has_waited = 1;
  }
  const bool lost = is_cut_off();  // first, so that it hides no ticket that came before it
  if (look(wanted, Stage::completed)) return true;
  if (lost) throw_daemon_lost();
  return false;
}

bool EventHold::has_answer_for(std::uint64_t ticket) const noexcept {
  const proto::Progress progress = state_.observe();
  return progress.completed >= ticket || progress.health != Health::open || closed() || is_cut_off();
}

std::optional<std::uint64_t> EventHold::look(std::uint64_t ticket, Stage stage) const {
  const proto::Progress progress = observe();
  if (progress.completed >= ticket) return progress.completed;
  if (progress.health != Health::open) throw_ended(ticket, progress.health);
  if (stage == Stage::issued && state_.issued() >= ticket) return progress.completed;
  return std::nullopt;
}

std::uint64_t EventHold::synchronize(std::uint64_t wanted, Pacer pacer) {
  Span span(audience_, Span::Kind::wait, "synchronize", wanted);
  auto completed = spin(wanted, Stage::completed, pacer);  // only reads
  if (!completed) {
    const Call call(*this);
    completed = wait(wanted, Stage::completed, pacer);
  }
  span.succeed();
  return *completed;
}

bool EventHold::wait_quietly(std::uint64_t ticket, Stage stage, Pacer& pacer) {
  std::optional<Span> span;
  if (audience_.present && pacer.timeout().count() != 0)
    span.emplace(audience_, Span::Kind::wait, "wait", ticket);
  try {
    if (!spin(ticket, stage, pacer)) {
      const Call call(*this);
      wait(ticket, stage, pacer);
    }
    if (span) span->succeed();
    return true;
  } catch (const TimeoutError&) {
    return false;
  } catch (const Closed&) {
    return true;
  } catch (const EventEnded& error) {
    if (error.event != event_id()) throw;  // for a stream wait that this thread queued earlier
    return true;
  } catch (const DaemonLost&) {
    if (is_cut_off()) throw;
    return true;
  }
}

std::optional<std::uint64_t> EventHold::spin(std::uint64_t ticket, Stage stage, const Pacer& pacer) const {
  for (int looks = pacer.looks_this_round(); looks > 0; --looks) {
    if (const auto completed = look(ticket, stage)) return completed;
    relax_cpu();
  }
  return std::nullopt;
}

std::uint64_t EventHold::wait(std::uint64_t ticket, Stage stage, Pacer& pacer) {
  Note note(*this, {ticket});
  for (;;) {
    if (const auto completed = spin(ticket, stage, pacer)) return *completed;
    // One more look follows these, so that neither hides a ticket that came before it.
    const bool lost = is_cut_off();
    const bool in_time = pacer.advance();
    if (const auto completed = look(ticket, stage)) return *completed;
    if (lost) throw_daemon_lost();
    if (!in_time) throw_timeout(ticket, pacer);
    if (pacer.spinning()) {
      if (pacer.waited() > kLongSpin) note.keep_up(pacer);
      if (state_.issued() < ticket) pacer.give_way();
      continue;
    }

    note.keep_up(pacer);
    if (state_.issued() < ticket) {
      sleep_until_issued(ticket, pacer);
    } else if (stage == Stage::completed) {
      pacer.nap();
    }
  }
}

void EventHold::sleep_until_issued(std::uint64_t ticket, const Pacer& pacer) const {
  const std::uint32_t epoch = state_.announce_sleep();
  const std::stop_callback waker(Interrupts::stop_token(), [this] { state_.wake(); });
  if (!look(ticket, Stage::issued) && !is_cut_off() && !pacer.is_cut_short())
    state_.sleep(epoch, pacer.longest_sleep());
}

void EventHold::require_recordable() const {
  if (state_.broken()) throw peer_lost(state_.issued() + 1, Health::broken);
}

// The second look closes the race: either an exiting thread sees the owner word, or this sees the gate.
bool EventHold::try_own() const {
  if (exit_gate.holds_this_thread() || !state_.try_own(granted().holder)) return false;
  if (!exit_gate.holds_this_thread()) return true;
  state_.disown();
  return false;
}

void EventHold::take_ownership(Pacer& pacer) {
  require_recordable();
  if (!try_own()) wait_for_ownership(pacer);
  if (!std::exchange(recorder_.joined, true)) state_.join(holder_);
}

// An owner that dies never lets go, but its death breaks the event.
void EventHold::wait_for_ownership(Pacer& pacer) {
  Note note(*this, {state_.issued() + 1, proto::Subject::turn});
  for (require_recordable(); !try_own(); require_recordable()) {
    require_open();
    require_daemon_if_ipc();
    if (!pacer.advance()) {
      throw TimeoutError(
          fmt::format("timed out recording {}: another thread or process is inside record; check that it is "
                      "not stopped, or allow longer",
                      describe()));
    }
    if (pacer.waited() > kLongSpin) note.keep_up(pacer);
    pacer.nap();
    for (int pauses = 0; pauses < pacer.looks_this_round(); ++pauses) relax_cpu();
  }
}

std::uint64_t EventHold::record_from_host(Pacer&& pacer) {
  state_.prepare_to_complete();
  const Call call(*this);
  if (is_ipc()) {
    throw InvalidArgument(fmt::format(
        "{} is an ipc event, which only a stream can record; use create_counter to record from the host",
        describe()));
  }
  // The long wait comes before owning the event, which would hold up other recorders and make this process's
  // death break it. The second wait is only for records that slipped in between.
  const auto wait_for_earlier = [&] {
    const std::uint64_t newest = state_.issued();
    // Knowing it saves fetching the word from the core of whoever is spinning on it.
    const bool known_complete = newest == last_host_ticket_.load(std::memory_order_relaxed);
    if (!known_complete && state_.observe().completed < newest) {
      wait(newest, Stage::completed, pacer);
      pacer.check_for_interrupt();
    }
    return newest;
  };
  Span span(audience_, Span::Kind::record, "record", 0);
  check_not_tainted();
  wait_for_earlier();
  const Ownership ownership(*this, pacer);
  const std::uint64_t ticket = wait_for_earlier() + 1;
  if (stamps_) stamps_->stamp_on_host(ticket);
  state_.issue(ticket);
  state_.complete(ticket);
  last_host_ticket_.store(ticket, std::memory_order_relaxed);
  return span.succeed(ticket);
}

}  // namespace cuev::detail
