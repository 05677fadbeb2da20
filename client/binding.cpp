#include <cuev/binding.hpp>
#include <cuev/exit.hpp>

#include "client/access.hpp"
#include "client/buffer/open_buffer.hpp"
#include "client/channel/consumer_state.hpp"
#include "client/channel/producer_state.hpp"
#include "client/connection/fork_aware_handle.hpp"
#include "client/connection/session_list.hpp"
#include "client/event/core/event_ended.hpp"
#include "client/event/core/queued_waits.hpp"
#include "client/event/monitor/broken_wait_monitor.hpp"
#include "client/event/monitor/event_monitor.hpp"
#include "client/process/program_name.hpp"
#include "client/queue/open_queue.hpp"

void cuev::detail::Access::put_back(QueueItem& item) {
  static_cast<void>(item.claimed());
  item.queue_->consumer().put_back(std::move(item.item_));
}

namespace cuev::binding {

using detail::Access;
using detail::BrokenWaitMonitor;

const PeerLost& BrokenWait::error() const { return state_->error; }
pthread_t BrokenWait::thread() const { return state_->wait.thread; }
pid_t BrokenWait::thread_id() const { return state_->wait.thread_id; }
void BrokenWait::release() const { BrokenWaitMonitor::get().release(*state_); }

bool BrokenWait::has_reached(pthread_t receiver) const {
  return receiver == thread() ? state_->raised : state_->told;
}

void BrokenWait::mark_reached(pthread_t receiver) const {
  BrokenWaitMonitor::get().mark_reached(*state_,
                                        receiver == thread() ? thread_id() : detail::this_thread_id());
}

void interrupt_with(void (*interrupt)(const BrokenWait&)) { BrokenWaitMonitor::interrupt = interrupt; }

bool is_for_earlier_wait(const Error& error) {
  const auto* ended = dynamic_cast<const detail::EventEnded*>(&error);
  return ended != nullptr && ended->is_for_earlier_wait;
}

std::function<void()> throw_later(const PeerLost& error) {
  return [copy = dynamic_cast<const detail::EventEnded&>(error)] {
    detail::public_call([&] { throw detail::EventEnded(copy); });
  };
}

void describe(const Producer& producer, std::string_view role, std::string_view awaited) {
  Access::state(producer).channel().describe_as(role, awaited);
}

void describe(const Consumer& consumer, std::string_view role, std::string_view awaited) {
  Access::state(consumer).channel().describe_as(role, awaited);
}

Channel open_channel_at_once(const Client& client, std::string_view name) {
  return Access::open_channel_at_once(client, name);
}

bool put_back(Message& message) {
  const bool is_back = Access::state(message).put_back(message);
  if (is_back) Access::forget(message);
  return is_back;
}

void put_back(QueueItem& item) { Access::put_back(item); }

void revoke(const Client& client, const Token& token, bool died) {
  proto::OpenById parsed;
  detail::refer_to(token, parsed);
  if (const auto session = detail::SessionList::get().connect_if_running(Access::endpoint(client)))
    session->post(proto::Revoke{parsed.table, parsed.object, parsed.token, died});
}

void expect_end_of(const Queue& queue, pid_t pid) {
  const auto& handle = detail::ForkAwareHandle<detail::OpenQueue>::of(Access::handle(queue));
  handle.info().core().expect_end_of(pid);
  if (const detail::OpenQueue* own = handle.if_ours()) own->core().tell_daemon_of_end(pid);
}

bool is_blocked_by_itself(const Producer& producer) { return Access::state(producer).is_blocked_by_itself(); }
bool is_blocked_by_itself(const Consumer& consumer) { return Access::state(consumer).is_blocked_by_itself(); }

std::size_t messages_held_by(const Consumer& consumer) { return Access::state(consumer).held(); }

std::shared_ptr<const SharedBuffer> buffer_of(const Slot& slot) {
  return Access::state(slot).channel().buffer();
}

std::shared_ptr<const SharedBuffer> buffer_of(const Message& message) {
  return Access::state(message).channel().buffer();
}

std::shared_ptr<const void> keep_mapped(const SharedBuffer& buffer) {
  return detail::ForkAwareHandle<detail::OpenBuffer>::of(Access::handle(buffer)).usable().keep_mapped();
}

void set_program_name(std::string_view name) { detail::set_program_name(name); }

bool has_stuck_stream() { return BrokenWaitMonitor::get().has_stuck_stream(); }

void limit_exit() { BrokenWaitMonitor::get().limit_exit(peer_lost_exit_status); }

void report_failure(std::string_view cause) { detail::report_process_failure(cause); }

}  // namespace cuev::binding
