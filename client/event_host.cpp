// What threads do with an event: look, wait and record. None of it needs CUDA.
#include "client/event_hold.hpp"
#include "client/exit_gate.hpp"
#include "support/text.hpp"

namespace cuev::detail {
namespace {

using proto::Health;

constexpr std::chrono::milliseconds kLongSpin{1};

// Shows in the table what a long wait is for. Of several threads on one hold, the latest shows.
class WaitNote {
 public:
  explicit WaitNote(proto::Seat& seat) : seat_(seat) {}
  WaitNote(const WaitNote&) = delete;
  WaitNote& operator=(const WaitNote&) = delete;
  ~WaitNote() {
    if (ticket_ != 0) seat_.waiting_for.compare_exchange_strong(ticket_, 0);
  }

  void show(std::uint64_t ticket, support::Clock::time_point since) {
    if (ticket_ != 0 && seat_.waiting_for.load(std::memory_order_relaxed) != 0) return;
    ticket_ = ticket;
    seat_.waiting_since = static_cast<std::uint64_t>(since.time_since_epoch().count());
    seat_.waiting_for = ticket;
  }

 private:
  proto::Seat& seat_;
  std::uint64_t ticket_ = 0;
};

}  // namespace

// A fast GPU can complete a ticket before its recorder has advanced `issued`.
std::uint64_t EventHold::issued() const {
  const std::uint64_t issued = state_.issued();
  return std::max(issued, completed());
}

bool EventHold::query(std::optional<Ticket> ticket) const {
  const std::uint64_t wanted = resolve(ticket);
  if (look(wanted, Stage::completed)) return true;
  if (!is_cut_off()) return false;
  if (look(wanted, Stage::completed)) return true;
  throw_daemon_lost();
}

std::optional<std::uint64_t> EventHold::look(std::uint64_t ticket, Stage stage) const {
  const proto::Progress progress = observe();
  if (progress.completed >= ticket) return progress.completed;
  if (progress.health != Health::open) throw_ended(ticket, progress.health);
  if (stage == Stage::issued && state_.issued() >= ticket) return progress.completed;
  return std::nullopt;
}

std::uint64_t EventHold::synchronize(std::uint64_t wanted, Pacer pacer) {
  if (const auto completed = spin(wanted, Stage::completed, pacer)) return *completed;  // only reads
  const Call call(*this);
  return wait(wanted, Stage::completed, pacer);
}

bool EventHold::wait_quietly(std::uint64_t ticket, Stage stage, Pacer& pacer) {
  try {
    if (spin(ticket, stage, pacer)) return true;
    const Call call(*this);
    wait(ticket, stage, pacer);
    return true;
  } catch (const TimeoutError&) {
    return false;
  } catch (const Closed&) {
    return true;
  } catch (const PeerLost&) {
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
  WaitNote note(seat_);
  for (;;) {
    if (const auto completed = spin(ticket, stage, pacer)) return *completed;
    // One more look follows these, so that neither hides a ticket that came before it.
    const bool lost = is_cut_off();
    const bool in_time = pacer.advance();
    if (const auto completed = look(ticket, stage)) return *completed;
    if (lost) throw_daemon_lost();
    if (!in_time) throw_timeout(ticket, pacer);
    if (pacer.spinning()) {
      if (pacer.waited() > kLongSpin) note.show(ticket, pacer.started());
      if (state_.issued() < ticket) pacer.give_way();
      continue;
    }

    note.show(ticket, pacer.started());
    if (state_.issued() < ticket) {
      sleep_until_issued(ticket, pacer);
    } else if (stage == Stage::completed) {
      pacer.nap();
    }
  }
}

void EventHold::sleep_until_issued(std::uint64_t ticket, const Pacer& pacer) const {
  const std::uint32_t epoch = state_.announce_sleep();
  if (!look(ticket, Stage::issued) && !is_cut_off()) state_.sleep(epoch, pacer.longest_sleep());
}

void EventHold::require_recordable() const {
  if (state_.broken()) throw peer_lost(state_.issued() + 1, Health::broken);
}

// The second look closes the race: either an exiting thread sees the owner word, or this sees the gate.
bool EventHold::try_own() const {
  if (exit_gate.holds_this_thread() || !state_.try_own(granted().seat)) return false;
  if (!exit_gate.holds_this_thread()) return true;
  state_.disown();
  return false;
}

// An owner that dies never lets go, but its death breaks the event.
void EventHold::take_ownership(Pacer& pacer) {
  for (require_recordable(); !try_own(); require_recordable()) {
    require_open();
    require_daemon_if_ipc();
    if (!pacer.advance()) {
      throw TimeoutError(support::concat("timed out recording ", describe(),
                                         ": another thread or process is inside record; check that it is not "
                                         "stopped, or allow longer"));
    }
    pacer.nap();
    for (int pauses = 0; pauses < pacer.looks_this_round(); ++pauses) relax_cpu();
  }
  if (!std::exchange(recorder_.joined, true)) state_.join(seat_);
}

std::uint64_t EventHold::record_from_host(Pacer pacer) {
  state_.prepare_to_complete();
  const Call call(*this);
  if (is_ipc()) {
    throw InvalidArgument(support::concat(
        describe(),
        " is an ipc event, which only a stream can record; use create_counter to record from the host"));
  }
  // The long wait comes before owning the event, which would hold up other recorders and make this process's
  // death break it. The second wait is only for records that slipped in between.
  const auto wait_for_earlier = [&] {
    const std::uint64_t newest = state_.issued();
    // Knowing it saves fetching the word from the core of whoever is spinning on it.
    const bool known_complete = newest == last_host_ticket_.load(std::memory_order_relaxed);
    if (!known_complete && state_.observe().completed < newest) wait(newest, Stage::completed, pacer);
    return newest;
  };
  wait_for_earlier();
  const Ownership ownership(*this, pacer);
  const std::uint64_t ticket = wait_for_earlier() + 1;
  state_.issue(ticket);
  state_.complete(ticket);
  last_host_ticket_.store(ticket, std::memory_order_relaxed);
  return ticket;
}

}  // namespace cuev::detail
