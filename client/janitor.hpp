#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>

#include "support/deadline.hpp"

namespace cuev::detail {

// Runs destructors that may block in the driver. It has a thread of its own because unregistering memory
// waits for every stream, including one stuck behind a dead recorder, which is just when `on_broken` must
// still fire.
class Janitor {
 public:
  void dispose(std::shared_ptr<void> garbage);

  // Takes no more work and waits for the current piece, so that none runs while the driver shuts down.
  void stop(support::Deadline deadline);

 private:
  void run();

  std::mutex mutex_;
  std::condition_variable finished_;
  std::deque<std::shared_ptr<void>> garbage_;
  bool running_ = false;
  bool stopped_ = false;
};

}  // namespace cuev::detail
