#include "client/queue/queue_core.hpp"

#include <stop_token>
#include <thread>

#include "client/base/thread_tag.hpp"
#include "client/event/core/event_errors.hpp"
#include "client/wait/interrupts.hpp"
#include "support/format.hpp"
#include "support/text.hpp"

namespace cuev::detail {
namespace {

using namespace std::chrono_literals;
using proto::Health;

// A wait on either event shows as one for its first ticket.
constexpr WaitTarget kQueueWait{.ticket = 1};
// A peer may be stopped between clearing the sleepers' mark and waking them.
constexpr std::chrono::nanoseconds kLongestQueueSleep = 100ms;
// Waking every producer for each place would cost a fast consumer most of its time. So while a long queue is
// full, they first look for themselves.
constexpr std::uint64_t kLongQueue = 32;
constexpr auto kNapsForRoom = 2ms;
constexpr auto kNapForRoom = 50us;
constexpr auto kLeaveAfter = 20ms;

}  // namespace

QueueCore::QueueCore(const OpenObject& queue, const OpenResult& opened)
    : queue_(queue),
      is_kept_(opened.details<proto::QueueDetails>().is_kept),
      control_(support::map_shared(opened.response.fd.get(), 0, sizeof(proto::QueueMemory))),
      state_(*static_cast<proto::QueueMemory*>(control_.get_address())),
      wording_(std::make_shared<QueueWording>(queue.describe(), opened.details<proto::QueueDetails>())),
      items_(OpenEvent::open(opened.connection, opened.details<proto::QueueDetails>().items, {}, wording_)),
      room_(OpenEvent::open(opened.connection, opened.details<proto::QueueDetails>().room, {}, wording_)) {}

void QueueCore::join(Side side) {
  Role& role = role_of(side);
  const void* only = role.only_thread.load(std::memory_order_relaxed);
  if (only != thread_tag() && only != this &&
      (only != nullptr || !role.only_thread.compare_exchange_strong(only, thread_tag())))
    role.only_thread = this;
  if (!role.is_joined.load(std::memory_order_acquire)) join_now(side);
}

// The daemon has the recorder before it hears of the role, so a newcomer never seems to have left.
void QueueCore::join_now(Side side) {
  const bool consumes = side == Side::consumer;
  queue_.require_open();
  const proto::OpenById open{
      .recorder = true, .table = queue_.table_id(), .object = (consumes ? room_ : items_)->object()};
  const auto event = OpenEvent::make(request(open), wording_);
  queue_.session().post(proto::TakeRole{queue_.id(), consumes});
  const std::lock_guard lock(roles_mutex_);
  Role& role = role_of(side);
  if (role.as_recorder || queue_.closed()) return event->close();
  role.as_recorder = event;
  role.is_joined = true;
}

void QueueCore::leave(Side side) {
  const std::lock_guard lock(roles_mutex_);
  Role& role = role_of(side);
  role.is_joined = false;
  if (const auto event = std::exchange(role.as_recorder, nullptr)) event->close();
}

// Coming back costs a request, so a short wait does not count.
void QueueCore::leave_if_waiting_alone(Side side, const Backoff& backoff) {
  if (backoff.waited() >= kLeaveAfter && role_of(side).only_thread == thread_tag()) leave(side);
}

void QueueCore::expect_end_of(pid_t pid) const {
  const proto::Table& table = queue_.session().table();
  for (std::uint32_t index = table.holders_used(); index-- > 0;) {
    proto::HolderEntry& holder = table.holder(index);
    const bool is_ours = holder.generation == items_->object() || holder.generation == room_->object();
    if (is_ours && holder.client != 0 && std::cmp_equal(proto::holder_of(table, index).pid, pid))
      holder.leaving = 1;
  }
}

void QueueCore::tell_daemon_of_end(pid_t pid) const {
  const proto::ExpectEnd end{queue_.id(), static_cast<std::uint32_t>(pid)};
  try {
    if (!queue_.closed()) queue_.session().try_call(end, support::Deadline(std::chrono::milliseconds(250)));
  } catch (const Error&) {
    // Expected: the daemon is of an earlier release, or has gone, and then nobody can open the queue.
  }
}

// The daemon may add a newcomer just before the last peer leaves, and drop one just after it has joined.
Health QueueCore::fate_of_peers(Side side, bool awaits_newcomers) const {
  const std::uint32_t awaited = awaits_newcomers ? proto::kAnyNewcomer : proto::kStartingNewcomer;
  const std::uint32_t newcomers = state_.header().newcomers.load();
  const Health health = event_of(side).health();
  const bool may_come = ((newcomers | state_.header().newcomers.load()) & awaited) != 0;
  queue_.require_open();
  if (health == Health::broken) return health;
  // With no daemon, nobody can come.
  if (queue_.session().lost())
    return health == Health::closed && (may_come || !awaits_newcomers) ? Health::orphaned : health;
  return may_come ? Health::open : health;
}

void QueueCore::throw_peers_lost(Side side, Health fate) const {
  if (fate != Health::orphaned) throw wording_->peer_lost(event_of(side), 0, fate);
  throw DaemonLost(support::format("{} has lost its daemon at {}, and has no {}; create it again",
                                   queue_.describe(), support::quote(queue_.session().socket()),
                                   side == Side::consumer ? "producer" : "consumer"));
}

void QueueCore::throw_timeout(Side side, Timeout timeout) const {
  throw TimeoutError(support::format(
      "timed out after {:g} s waiting for {}; see `cuevctl why`, or allow longer",
      support::seconds(timeout.duration()), wording_->explain_wait(event_of(side), kQueueWait)));
}

bool QueueCore::retry(Side side, Backoff& backoff, const std::function<Attempt()>& attempt) const {
  std::optional<ExternalWait> report;
  for (Attempt last = attempt(); last != Attempt::over; last = attempt()) {
    if (!backoff.advance()) return false;
    if (backoff.spinning()) {
      backoff.yield();
      continue;
    }
    if (!report) report.emplace(dependency(side, last), side == Side::consumer ? "get" : "put", false);
    report->refresh(backoff);
    if (last == Attempt::must_poll) {
      backoff.nap();
    } else if (side == Side::producer && backoff.waited() < kNapsForRoom &&
               state_.header().max_items >= kLongQueue) {
      std::this_thread::sleep_for(std::min<std::chrono::nanoseconds>(kNapForRoom, backoff.longest_sleep()));
    } else {
      const proto::EventState& event = event_of(side).state();
      const std::uint32_t epoch = event.announce_sleep();
      const std::stop_callback waker(Interrupts::stop_token(), [&] { event.wake(); });
      last = attempt();
      if (last == Attempt::over) break;
      if (last == Attempt::must_sleep)
        event.sleep(epoch, std::min(backoff.longest_sleep(), kLongestQueueSleep));
      backoff.check_for_interrupt();
    }
  }
  return true;
}

WaitDependency QueueCore::dependency(Side side, Attempt attempt) const {
  return {event_of(side).shared_from_this(), kQueueWait, attempt == Attempt::must_sleep};
}

void QueueCore::close(std::optional<std::string_view> cause) {
  const std::lock_guard lock(roles_mutex_);
  std::vector<OpenEvent*> events{roles_[0].as_recorder.get(), roles_[1].as_recorder.get(), &*items_, &*room_};
  std::erase(events, nullptr);
  for (const OpenEvent* event : events) {
    if (cause) event->mark_failed(*cause);
  }
  queue_.session().send_close(queue_.id(), false);
  for (OpenEvent* event : events) event->close();
}

}  // namespace cuev::detail
