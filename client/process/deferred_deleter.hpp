#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <mutex>

#include "client/process/fork.hpp"
#include "support/deadline.hpp"

namespace cuev::detail {

// Runs destructors that may block in the driver. Unregistering memory waits for every stream of a context,
// including one stuck behind a dead recorder. So each context's work has a queue and a thread of its own.
class DeferredDeleter {
 public:
  static constexpr std::uint64_t kNoContext = UINT64_MAX;
  static constexpr std::uint64_t kAnyContext = UINT64_MAX - 1;

  static DeferredDeleter& get() { return PerProcess<DeferredDeleter>::get(); }

  // `awaited` is the id of the context whose streams the destructor waits for.
  void dispose(std::shared_ptr<void> garbage, std::uint64_t awaited);

  // Takes no more work and waits for the current pieces, so that none runs while the driver shuts down.
  void stop(support::Deadline deadline);

 private:
  struct Queue {
    std::deque<std::shared_ptr<void>> garbage;
    bool running = false;
  };

  void run(Queue& queue);

  std::mutex mutex_;
  std::condition_variable finished_;
  std::map<std::uint64_t, Queue> queues_;
  bool stopped_ = false;
};

}  // namespace cuev::detail
