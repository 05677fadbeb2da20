#pragma once

#include <functional>
#include <map>
#include <optional>

#include "support/child_process.hpp"
#include "tools/ctl/mps/mps_control.hpp"
#include "tools/ctl/run/job_folder.hpp"

namespace cuev::ctl {

// A job's own daemon, and perhaps its own MPS. Each has a session of its own, so that what is meant for the
// job's process group or terminal does not stop it first.
class JobServices {
 public:
  // `check` is called while they start, and may throw to give up.
  JobServices(const JobFolder& folder, std::function<void()> check)
      : folder_(folder), check_(std::move(check)) {}
  JobServices(const JobServices&) = delete;
  JobServices& operator=(const JobServices&) = delete;
  ~JobServices();

  // Returns when they answer, with this process's environment set for them.
  void start(bool wants_mps, support::Deadline deadline);

  // What `start` has set in the environment.
  [[nodiscard]] const std::map<std::string, std::string>& settings() const { return settings_; }

  // False if the job has none, or has joined one that was there.
  [[nodiscard]] bool has_own_mps() const { return mps_.has_value(); }

  // Those that still run.
  [[nodiscard]] std::vector<pid_t> pids();

  void stop_daemon();

 private:
  void set(const std::string& name, const std::string& value);
  void start_daemon(support::Deadline deadline);
  void start_or_join_mps(support::Deadline deadline);
  void start_mps(support::Deadline deadline);
  void stop_mps();
  void await_answer(const char* name, support::ChildProcess& service, const std::function<bool()>& answers,
                    support::Deadline deadline) const;

  const JobFolder& folder_;
  std::function<void()> check_;
  std::map<std::string, std::string> settings_;
  std::optional<support::ChildProcess> mps_;
  std::optional<support::ChildProcess> daemon_;
};

}  // namespace cuev::ctl
