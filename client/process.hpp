#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "client/dial.hpp"
#include "client/janitor.hpp"
#include "client/timeline.hpp"
#include "client/wait_monitor.hpp"

namespace cuev::detail {

class Session;

// Every descriptor that this process has of one table. They close together, because closing any one of them
// drops all of the process's locks on the table, and so makes it look dead.
using TableFiles = std::vector<support::UniqueFd>;

// How many forks lie between the first process to use cuev and this one.
inline std::atomic<std::uint32_t> fork_depth{0};

// What a process has one of. It is never destroyed, so threads and static destructors can use it during exit.
// A forked child gets a fresh one, and never touches its parent's, whose locks may be held.
class Process {
 public:
  static Process& get();

  // The session with the daemon at `endpoint`, which is connected, and even started, if need be.
  std::shared_ptr<Session> session(const Endpoint& endpoint);

  // The same, but null if no daemon listens.
  std::shared_ptr<Session> existing_session(const Endpoint& endpoint);

  std::shared_ptr<TableFiles> keep_table_file(std::uint64_t table, support::UniqueFd fd);
  void forget(const Session& session);
  Janitor& janitor() { return janitor_; }
  WaitMonitor& wait_monitor() { return wait_monitor_; }

  // Of every session. Each keeps its holder entry during the visit, which must neither open nor close any.
  void for_each_event(const std::function<void(EventHold&)>& visit);
  void report_failure(std::string_view cause);

  static std::string program_name();
  static void set_program_name(std::string_view name);

  // Null unless $CUEV_TRACE was set when this process first held an event.
  Timeline* timeline();

  // Call once CUDA has started. Exit handlers run newest first, and ours must run before the driver's.
  static void finish_before_cuda_exits();
  static void at_exit();

 private:
  std::shared_ptr<Session> find(const std::string& socket);
  std::shared_ptr<Session> greet(const Endpoint& endpoint, support::UniqueFd socket,
                                 support::Deadline deadline);
  std::vector<std::shared_ptr<Session>> sessions();
  static void after_fork_in_child();

  std::mutex mutex_;
  std::vector<std::shared_ptr<Session>> sessions_;  // with lost ones that are still in use
  std::map<std::uint64_t, std::weak_ptr<TableFiles>> table_files_;
  Janitor janitor_;
  WaitMonitor wait_monitor_;
  std::optional<std::unique_ptr<Timeline>> timeline_;
  std::optional<support::Deadline> exit_deadline_;
};

}  // namespace cuev::detail
