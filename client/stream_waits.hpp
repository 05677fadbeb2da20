#pragma once

#include <pthread.h>

#include <boost/container/small_vector.hpp>
#include <optional>
#include <vector>

#include "client/spin_lock.hpp"
#include "proto/event_state.hpp"
#include "proto/gate.hpp"

namespace cuev::detail {

class ContextView;

// The kernel's id of this thread.
pid_t this_thread_id();

// Counts the process's stream waits. Work can be behind a wait only if it was queued after it.
inline std::atomic<std::uint64_t> wait_order{0};

// The gate of one opening of an event, and which threads have queued waits behind it.
class StreamWaits {
 public:
  // One thread's waits.
  struct Entry {
    pid_t thread_id;
    pthread_t thread;
    std::uint64_t ticket = 0;       // the highest
    std::uint64_t first_order = 0;  // of the oldest that may be pending
    std::uint64_t last_order = 0;
    const ContextView* view = nullptr;
  };

  StreamWaits(const proto::Table& table, const proto::EventState& state, std::uint32_t holder)
      : table_(table), state_(state), holder_(holder) {}

  // Comes before the last look at the event, so that a break is either seen by that look or sees this.
  // Returns the value to wait for at the gate.
  std::uint64_t note(std::uint64_t ticket, std::uint64_t completed, const ContextView& view);

  // Removes the entries that a break has hit; with `all`, those for good tickets too.
  std::vector<Entry> take_broken(bool all);

  // Whether a stream may be waiting at the closed gate.
  [[nodiscard]] bool holds_work_back(std::uint64_t last_good);

  void open_gate();

  // Nothing touches the holder entry after this.
  void retire();
  [[nodiscard]] bool is_retired() const { return retired_; }

 private:
  const proto::Table& table_;
  const proto::EventState& state_;
  std::uint32_t holder_;
  SpinLock mutex_;
  boost::container::small_vector<Entry, 1> entries_;
  std::optional<std::uint64_t> base_;  // once the gate is armed
  std::uint64_t highest_ = 0;
  bool opened_ = false;
  std::atomic<bool> retired_{false};
};

}  // namespace cuev::detail
