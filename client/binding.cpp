#include <cuev/binding.hpp>
#include <cuev/exit.hpp>

#include "client/process.hpp"

namespace cuev::binding {

using detail::Process;

const PeerLost& BrokenWait::error() const { return state_->error; }
pthread_t BrokenWait::thread() const { return state_->wait.thread; }
pid_t BrokenWait::thread_id() const { return state_->wait.thread_id; }
void BrokenWait::release() const { Process::get().wait_monitor().release(*state_); }

bool BrokenWait::has_reached(pthread_t receiver) const {
  return receiver == thread() ? state_->raised : state_->told;
}

void BrokenWait::mark_reached(pthread_t receiver) const {
  Process::get().wait_monitor().mark_reached(*state_,
                                             receiver == thread() ? thread_id() : detail::this_thread_id());
}

void interrupt_with(void (*interrupt)(const BrokenWait&)) { detail::WaitMonitor::interrupt = interrupt; }

bool is_for_earlier_wait(const Error& error) {
  const auto* ended = dynamic_cast<const detail::EventEnded*>(&error);
  return ended != nullptr && ended->is_for_earlier_wait;
}

void set_program_name(std::string_view name) { Process::set_program_name(name); }

bool has_stuck_stream() { return Process::get().wait_monitor().has_stuck_stream(); }

void limit_exit() { Process::get().wait_monitor().limit_exit(peer_lost_exit_status); }

void report_failure(std::string_view cause) { Process::get().report_failure(cause); }

}  // namespace cuev::binding
