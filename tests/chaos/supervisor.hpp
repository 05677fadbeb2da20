#pragma once

#include <random>
#include <vector>

#include "support/child_process.hpp"
#include "support/shared_memory.hpp"
#include "support/temp_folder.hpp"
#include "tests/chaos/board.hpp"

namespace cuev::chaos {

// Runs a daemon and the actors, and kills, stops and resumes them. It never starts CUDA, and holds nothing
// itself. The seed fixes what it does; where that finds the others is up to the scheduler.
class Supervisor {
 public:
  Supervisor(Mode mode, std::uint64_t seed);
  Supervisor(const Supervisor&) = delete;
  Supervisor& operator=(const Supervisor&) = delete;
  ~Supervisor();

  // Throws if anything hangs, fails or leaks. Returns a report.
  std::string run(std::uint64_t kills);

 private:
  using Process = std::optional<support::ChildProcess>;

  struct Usage {
    std::size_t descriptors;
    double resident_mib;
  };

  void start_daemon();
  void stop_daemon();
  void start_actor(std::size_t part);
  void pass_time(std::chrono::microseconds length);
  static void kill(Process& victim, std::size_t part);
  void strike(bool spare_the_daemon);
  void require_progress();
  void check_exits();
  void await(const char* what, const std::function<bool()>& condition);
  void dismiss_actors();
  bool in_child(const std::function<void()>& body);
  bool fill_the_table();
  [[nodiscard]] Usage daemon_usage() const;
  double free_gpu_mib();

  support::TempFolder folder_;
  support::Shared<Board> board_;
  Stage stage_;
  std::mt19937_64 random_;
  Process daemon_;
  std::vector<pid_t> daemons_;
  std::array<Process, kCast.size()> actors_;
  std::uint64_t kills_ = 0;
  std::uint64_t daemon_kills_ = 0;
  std::uint64_t stops_ = 0;
  std::uint64_t stuck_and_told_ = 0;
  std::uint64_t ended_ = 0;
  std::uint64_t replaced_ = 0;
  std::chrono::nanoseconds longest_recovery_{};
};

}  // namespace cuev::chaos
