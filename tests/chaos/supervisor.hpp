#pragma once

#include <random>

#include "tests/chaos/testbed.hpp"

namespace cuev::chaos {

// Runs the actors of events and channels, and kills, stops and resumes them and the daemon. The seed fixes
// what it does; where that finds the others is up to the scheduler.
class Supervisor {
 public:
  Supervisor(Testbed& testbed, std::uint64_t seed)
      : testbed_(testbed), board_(testbed.stage().board), random_(seed) {}

  // Throws if anything hangs or fails. Returns a report.
  std::string run(std::uint64_t kills);

 private:
  void start_actor(std::size_t part);
  static void kill(Process& victim, std::size_t part);
  void strike(bool spare_the_daemon);
  void require_progress();
  void check_exits();
  void dismiss_actors();

  Testbed& testbed_;
  Board& board_;
  std::mt19937_64 random_;
  std::array<Process, kCast.size()> actors_;
  std::uint64_t daemon_kills_ = 0;
  std::uint64_t stops_ = 0;
  std::uint64_t stuck_and_told_ = 0;
  std::uint64_t ended_ = 0;
  std::uint64_t replaced_ = 0;
  std::chrono::nanoseconds longest_recovery_{};
};

}  // namespace cuev::chaos
