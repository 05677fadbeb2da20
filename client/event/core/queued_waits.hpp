#pragma once

#include <pthread.h>

#include <boost/container/small_vector.hpp>
#include <optional>
#include <vector>

#include "client/base/spin_lock.hpp"
#include "proto/event_state.hpp"
#include "proto/gate.hpp"

namespace cuev::detail {

class ContextMapping;

// The kernel's id of this thread.
pid_t this_thread_id();

// Counts the process's stream waits. Work can be behind a wait only if it was queued after it.
inline std::atomic<std::uint64_t> wait_order{0};

// The waits that one opening of an event has queued on streams, and the gate that they are behind.
class QueuedWaits {
 public:
  // One thread's waits.
  struct Entry {
    pid_t thread_id;
    pthread_t thread;
    std::uint64_t ticket = 0;       // the highest
    std::uint64_t first_order = 0;  // of the oldest that may be pending
    std::uint64_t last_order = 0;
    const ContextMapping* mapping = nullptr;
  };

  QueuedWaits(const proto::Table& table, const proto::EventState& state, std::uint32_t holder,
              std::uint64_t opening)
      : table_(table), state_(state), holder_(holder), opening_(opening) {}

  // Comes before the last look at the event, so that a break is either seen by that look or sees this.
  // Returns the value to wait for at the gate.
  std::uint64_t add(std::uint64_t ticket, std::uint64_t completed, const ContextMapping* mapping);

  // These follow the queueing of a wait on the event's word, or on its CUDA event.
  void note_word_wait(std::uint64_t ticket) { raise_to(highest_word_wait_, ticket); }
  void note_ipc_wait(std::uint64_t ticket) { raise_to(highest_ipc_wait_, ticket); }
  [[nodiscard]] std::uint64_t highest_word_wait() const { return highest_word_wait_; }

  // The context in which the CUDA event is waited for.
  [[nodiscard]] const ContextMapping* ipc_context() const { return ipc_context_; }
  void set_ipc_context(const ContextMapping& mapping) { ipc_context_ = &mapping; }
  // Whether a stream has yet to pass such a wait, and whether it never will.
  [[nodiscard]] bool has_ipc_wait() const;
  [[nodiscard]] bool has_stuck_a_stream() const;

  // Removes the entries that a break has hit; with `all`, those for good tickets too.
  std::vector<Entry> take_broken(bool all);

  // Whether a stream may be waiting at the closed gate.
  [[nodiscard]] bool holds_work_back(std::uint64_t last_good);

  void open_gate();

  // Nothing touches the holder entry after this.
  void retire();
  [[nodiscard]] bool is_retired() const { return retired_; }

 private:
  static void raise_to(std::atomic<std::uint64_t>& highest, std::uint64_t value) {
    std::uint64_t known = highest.load(std::memory_order_relaxed);
    while (known < value && !highest.compare_exchange_weak(known, value)) {
    }
  }

  const proto::Table& table_;
  const proto::EventState& state_;
  std::uint32_t holder_;
  std::uint64_t opening_;
  std::atomic<std::uint64_t> highest_word_wait_{0};
  std::atomic<std::uint64_t> highest_ipc_wait_{0};
  std::atomic<const ContextMapping*> ipc_context_{nullptr};
  SpinLock mutex_;
  boost::container::small_vector<Entry, 1> entries_;
  std::optional<std::uint64_t> base_;  // once the gate is armed
  std::uint64_t highest_ = 0;
  bool opened_ = false;
  std::atomic<bool> retired_{false};
};

}  // namespace cuev::detail
