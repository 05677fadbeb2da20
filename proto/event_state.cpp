#include "proto/event_state.hpp"

#include <bit>
#include <span>

#include "proto/futex.hpp"
#include "proto/gate.hpp"

namespace cuev::proto {
namespace {

// Differs in each life of a slot, so that a stalled reader of an old one cannot write `last_good`.
constexpr std::uint64_t unsettled(std::uint64_t generation) { return generation | std::uint64_t{1} << 63; }

// An owner word that no holder entry has.
constexpr std::uint32_t kDeadOwner = UINT32_MAX;

void store(std::span<std::atomic<char>> name, std::string_view text) {
  for (std::size_t i = 0; i < name.size(); ++i) name[i] = i < text.size() ? text[i] : '\0';
}

std::string load(std::span<const std::atomic<char>> name) {
  std::string text;
  for (const char letter : name) {
    if (letter == '\0') break;
    text += letter;
  }
  return text;
}

}  // namespace

void write_client(ClientEntry& client_entry, const ProcessInfo& who) {
  client_entry.pid = who.pid;
  store(client_entry.program, who.program);
}

ProcessInfo holder_of(const Table& table, std::uint32_t holder) {
  const std::uint32_t index = table.holder(holder).client_entry;
  if (index >= table.layout().clients) return {};
  return {table.client_entry(index).pid, load(table.client_entry(index).program)};
}

EventRef EventState::begin(const Table& table, std::uint32_t slot, std::uint64_t generation) {
  StatusLine& status = table.status(slot);
  status.generation = generation;
  status.status = 0;
  status.epoch &= ~1U;
  status.last_good = unsettled(generation);
  IssueLine& issue = table.issue(slot);
  issue.issued = 0;
  issue.owner = 0;
  issue.keep = 0;
  issue.in_channel = 0;
  issue.listening = 0;
  issue.ever_listened = 0;
  issue.has_gates = 0;
  issue.culprit_upstream = 0;
  issue.handle_state = HandleState::exported;
  const std::uint64_t base = table.completed(slot).word.load();
  issue.base = base;
  return {slot, generation, base};
}

// A word read before the status may predate the last recorder's last record, so this reads it again between
// two equal statuses.
Progress EventState::observe_ended() const {
  for (std::uint64_t before = status_->status.load();;) {
    if (health_of(before) == Health::broken) return {settle_last_good(), Health::broken};
    const std::uint64_t ticket = completed_->word.load() - ref_.base;
    const std::uint64_t after = status_->status.load();
    // No record writes a ticket this large, but a very late write from the slot's last life looks like one.
    if (after == before)
      return ticket < kReleaseTicket ? Progress{ticket, health_of(after)} : Progress{0, Health::broken};
    before = after;
  }
}

// Written once, by whoever comes first. The release value is stored only afterwards, so the winner of the
// exchange cannot have read it.
std::uint64_t EventState::settle_last_good() const {
  std::uint64_t settled = status_->last_good.load();
  if (settled != unsettled(ref_.generation)) return settled;
  std::uint64_t ticket = completed_->word.load() - ref_.base;
  if (ticket >= kReleaseTicket) ticket = 0;
  return status_->last_good.compare_exchange_strong(settled, ticket) ? ticket : settled;
}

bool EventState::settle_handle(HandleState wanted) const {
  HandleState found = HandleState::exported;
  return issue_->handle_state.compare_exchange_strong(found, wanted) || found == wanted;
}

// Either a break sees the armed gate, or the holder's next look sees the break.
std::uint64_t EventState::arm_gate(std::uint32_t holder) const {
  issue_->has_gates = 1;
  return Gate(table_->gate(holder)).arm();
}

void EventState::release_streams() const {
  const std::uint64_t last_good = settle_last_good();
  if (completed_->word.load() == word_for(kReleaseTicket)) return;
  if (table_->layout().has_gates && issue_->has_gates != 0) {
    for (std::uint32_t holder = table_->holders_used(); holder-- > 0;)
      Gate(table_->gate(holder)).close(table_->holder(holder), ref_.generation, last_good);
  }
  completed_->word.store(word_for(kReleaseTicket));
}

ProcessInfo EventState::culprit() const {
  return {status_->culprit_pid, load(status_->culprit_program),
          static_cast<BreakReason>(issue_->break_reason.load()), issue_->culprit_upstream != 0};
}

void EventState::note_failure(std::uint32_t pid, std::string_view text) const {
  if (!table_->layout().has_gates) return;
  FailureLine& line = table_->failure(ref_.slot);
  store(line.text, text);
  line.pid = pid;
  line.generation = ref_.generation;
}

std::string EventState::failure() const {
  if (!table_->layout().has_gates) return {};
  const FailureLine& line = table_->failure(ref_.slot);
  return line.generation == ref_.generation && line.pid == status_->culprit_pid ? load(line.text) : "";
}

void EventState::blame(const ProcessInfo& who) const {
  if (broken()) return;
  status_->culprit_pid = who.pid;
  store(status_->culprit_program, who.program);
  issue_->break_reason = static_cast<std::uint32_t>(who.reason);
  issue_->culprit_upstream = who.is_upstream ? 1 : 0;
}

// Counting the join makes a concurrent `end_without_recorder` that missed the holder entry fail its exchange.
void EventState::join(HolderEntry& holder) const {
  holder.recorder = 1;
  std::uint64_t status = status_->status.load();
  while (health_of(status) != Health::broken &&
         !status_->status.compare_exchange_weak(status, (status | kHealthMask) + 1)) {
  }
}

void EventState::sleep(std::uint32_t epoch, std::chrono::nanoseconds most) const {
  sleep_on(status_->epoch, epoch, most);
}

// The bit comes before the mark, so whoever clears the mark finds the bit.
std::uint32_t EventState::listen(std::uint32_t futex) const {
  const std::uint64_t bit = std::uint64_t{1} << futex;
  if ((issue_->ever_listened.load() & bit) == 0) issue_->ever_listened |= bit;
  if ((issue_->listening.load() & bit) == 0) issue_->listening |= bit;
  return announce_sleep();
}

void EventState::wake_pollers(std::uint64_t futexes) const {
  for (; futexes != 0; futexes &= futexes - 1) {
    PollerFutex& futex = table_->futexes()[std::countr_zero(futexes)];
    futex.last_slot.store(ref_.slot, std::memory_order_relaxed);
    wake_poller(futex);
  }
}

// Leaves the sleepers' mark, so that the next record still wakes them if this process dies half way. A
// recorder may have died between taking the listeners' bits and waking them, so this does not go by those.
void EventState::wake() const {
  status_->epoch += 2;
  wake_all_on(status_->epoch);
  wake_pollers(issue_->ever_listened);
}

// For a recorder, whose death would wake them too. One that died asleep costs a single extra wake.
void EventState::wake_and_unmark() const {
  std::uint32_t epoch = status_->epoch.load();
  while (!status_->epoch.compare_exchange_weak(epoch, (epoch | 1) + 1)) {
  }
  if (issue_->listening.load() != 0) wake_pollers(issue_->listening.exchange(0));
  wake_all_on(status_->epoch);
}

void EventState::break_for_good(const ProcessInfo& who) const {
  blame(who);
  status_->status = static_cast<std::uint64_t>(Health::broken);
  release_streams();
  wake();
}

bool EventState::break_if_unfinished(const Table& table, std::uint32_t holder, const ProcessInfo& who) const {
  const bool inside_record = is_owned_by(holder);
  if (!inside_record && table.holder(holder).last_ticket <= observe().completed) return false;
  break_for_good(who);
  if (inside_record) issue_->owner = kDeadOwner;  // or the holder entry's next holder would seem to be inside
  return true;
}

void EventState::end_without_recorder(Health ending, const std::function<bool()>& has_recorder) const {
  std::uint64_t status = status_->status.load();
  while (health_of(status) != Health::broken && !has_recorder() &&
         !status_->status.compare_exchange_strong(
             status, (status & ~kHealthMask) | static_cast<std::uint64_t>(ending))) {
  }
  wake();  // always: a recorder may have died between a change and its wake
}

}  // namespace cuev::proto
