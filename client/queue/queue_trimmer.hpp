#pragma once

#include <functional>
#include <mutex>
#include <vector>

#include "client/process/fork.hpp"

namespace cuev::detail {

// Memory is free only once every process has unmapped it, and an idle program makes no call that could. So a
// thread does that, for as long as the process has a queue open.
class QueueTrimmer {
 public:
  // Called twice a second until it returns false. A long round comes every few seconds.
  using Step = std::function<bool(bool is_long_round)>;

  static QueueTrimmer& get() { return PerProcess<QueueTrimmer>::get(); }

  void add(Step step);

 private:
  void run();

  std::mutex mutex_;
  std::vector<Step> added_;
  bool is_running_ = false;
};

}  // namespace cuev::detail
