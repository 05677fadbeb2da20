#pragma once

#include <string_view>
#include <vector>

#include "support/child_process.hpp"
#include "support/shared_memory.hpp"
#include "support/temp_folder.hpp"
#include "tests/chaos/board.hpp"

namespace cuev::chaos {

using Process = std::optional<support::ChildProcess>;

// What every scenario runs on: a private daemon, the board's clock, and a search for leaks at the end. This
// process never starts CUDA, and holds nothing itself.
class Testbed {
 public:
  explicit Testbed(Mode mode);
  Testbed(const Testbed&) = delete;
  Testbed& operator=(const Testbed&) = delete;
  ~Testbed();

  // Throws if the scenario leaks. Returns its report, with what the daemon and the GPU have kept.
  std::string run(const std::function<std::string()>& scenario);

  [[nodiscard]] const Stage& stage() const { return stage_; }

  [[nodiscard]] Process& daemon() { return daemon_; }
  void start_daemon();
  void check_daemon();

  // The clock runs only during these two.
  void pass_time(std::chrono::microseconds length);
  void await(std::string_view what, const std::function<bool()>& condition);

  void count_kill() { ++kills_; }
  [[nodiscard]] std::uint64_t kills() const { return kills_; }

 private:
  struct Usage {
    std::size_t descriptors;
    double resident_mib;
  };

  void stop_daemon();
  bool in_child(const std::function<void()>& body);
  bool fill_the_table();
  [[nodiscard]] Usage daemon_usage() const;
  double free_gpu_mib();

  support::TempFolder folder_;
  support::Shared<Board> board_;
  Stage stage_;
  Process daemon_;
  std::vector<pid_t> daemons_;
  std::uint64_t kills_ = 0;
};

}  // namespace cuev::chaos
