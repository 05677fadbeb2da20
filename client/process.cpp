#include "client/process.hpp"

#include <pthread.h>

#include <cuev/exit.hpp>
#include <thread>

#include "client/event_hold.hpp"
#include "client/exit_gate.hpp"
#include "proto/socket_path.hpp"
#include "support/for_good.hpp"

namespace cuev::detail {
namespace {

using namespace std::chrono_literals;

constexpr auto kExitPatience = 10s;
constexpr auto kJanitorPatience = 1s;
constexpr auto kRestOfExit = 1s;

std::atomic<Process*> current{nullptr};
std::atomic<const std::string*> chosen_name{nullptr};

// The library's destructor runs after the program's own, which may still record.
__attribute__((destructor)) void finish_last() { Process::at_exit(); }

}  // namespace

Process& Process::get() {
  [[maybe_unused]] static const bool installed = [] {
    current = new Process;
    return ::pthread_atfork([] { current.load()->mutex_.lock(); }, [] { current.load()->mutex_.unlock(); },
                            after_fork_in_child) == 0;
  }();
  return *current;
}

void Process::finish_before_cuda_exits() {
  [[maybe_unused]] static const int installed = std::atexit(at_exit);
}

// The parent's sockets close, so that its death still closes them. Its table files stay open: see TableFiles.
void Process::after_fork_in_child() {
  for (const auto& session : current.load()->sessions_) session->close_inherited_descriptors();
  support::keep_for_good(current.load());
  current = new Process;
  ++fork_depth;
  exit_gate.reset();
  WaitMonitor::reset_after_fork();
}

void Process::at_exit() {
  if (current == nullptr) return;
  Process& process = *current;
  exit_gate.close_until(support::Clock::time_point::max());
  // This runs once before the driver's exit handlers and once after, on one allowance.
  if (!process.exit_deadline_) process.exit_deadline_.emplace(kExitPatience);
  const support::Deadline deadline = *process.exit_deadline_;
  for (const auto& session : process.sessions()) session->prepare_for_exit(deadline);
  process.janitor_.stop(support::Deadline(kJanitorPatience));
  exit_gate.close_until(support::Clock::now() + kRestOfExit);
}

std::vector<std::shared_ptr<Session>> Process::sessions() {
  const std::lock_guard lock(mutex_);
  return sessions_;
}

void Process::for_each_event(const std::function<void(EventHold&)>& visit) {
  for (const auto& session : sessions()) session->watcher().for_each(visit);
}

void Process::report_failure(std::string_view cause) {
  for_each_event([&](EventHold& hold) {
    if (!hold.closed()) hold.mark_failed(cause);
  });
}

std::string Process::program_name() {
  const std::string* chosen = chosen_name;
  return chosen != nullptr ? *chosen : program_invocation_short_name;
}

void Process::set_program_name(std::string_view name) {
  const auto* copy = new std::string(name);
  support::keep_for_good(copy);  // another thread may be reading the last
  chosen_name = copy;
}

std::shared_ptr<Session> Process::session(const Endpoint& endpoint) {
  if (auto known = find(endpoint.socket)) return known;
  const support::Deadline deadline(endpoint.timeout.duration());
  for (int attempt = 1;; ++attempt) {
    auto socket = dial(endpoint.socket, deadline);
    try {
      return greet(endpoint, std::move(socket), deadline);
    } catch (const DaemonLost&) {
      // It was caught leaving, most likely.
      if (deadline.passed() || attempt == 5) throw;
      std::this_thread::sleep_for(deadline.left(attempt * 10ms));
    }
  }
}

std::shared_ptr<Session> Process::existing_session(const Endpoint& endpoint) {
  if (auto known = find(endpoint.socket)) return known;
  auto socket = proto::try_connect(endpoint.socket);
  if (!socket) return nullptr;
  return greet(endpoint, std::move(socket), support::Deadline(endpoint.timeout.duration()));
}

std::shared_ptr<Session> Process::find(const std::string& socket) {
  const std::lock_guard lock(mutex_);
  for (const auto& session : sessions_) {
    if (session->socket() == socket && !session->lost()) return session;
  }
  return nullptr;
}

// Threads that connect at the same moment each get a session. That is harmless, and spares a lock that would
// be held across a wait.
std::shared_ptr<Session> Process::greet(const Endpoint& endpoint, support::UniqueFd socket,
                                        support::Deadline deadline) {
  auto session = Session::greet(endpoint.socket, std::move(socket), deadline);
  const std::lock_guard lock(mutex_);
  session->start_watching();
  sessions_.push_back(session);
  return session;
}

std::shared_ptr<TableFiles> Process::keep_table_file(std::uint64_t table, support::UniqueFd fd) {
  const std::lock_guard lock(mutex_);
  std::erase_if(table_files_, [](const auto& entry) { return entry.second.expired(); });
  auto files = table_files_[table].lock();
  if (!files) table_files_[table] = files = std::make_shared<TableFiles>();
  files->push_back(std::move(fd));
  return files;
}

Timeline* Process::timeline() {
  const std::lock_guard lock(mutex_);
  if (!timeline_) timeline_ = Timeline::start();
  return timeline_->get();
}

void Process::forget(const Session& session) {
  const std::lock_guard lock(mutex_);
  std::erase_if(sessions_, [&](const auto& known) { return known.get() == &session; });
}

}  // namespace cuev::detail

void cuev::prepare_for_exit() { detail::Process::at_exit(); }
