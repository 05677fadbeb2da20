#pragma once

#include <atomic>
#include <memory>

#include "client/process.hpp"
#include "support/for_good.hpp"

namespace cuev::detail {

// What a public object points to. In a forked child, it swaps the parent's hold for one of the child's own on
// first use. It takes no lock, since a fork may have copied any lock in its held state.
template <class Hold>
class Handle {
 public:
  explicit Handle(std::shared_ptr<Hold> hold) : newest_(new Entry{std::move(hold), fork_depth, nullptr}) {}
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;

  // Inherited entries are never destroyed: that would reach the parent's session and CUDA.
  ~Handle() {
    close();
    Entry* entry = newest_;
    const Entry* inherited = entry->is_ours() ? entry->inherited : entry;
    if (inherited != nullptr) support::keep_for_good(inherited);
    if (entry->is_ours()) delete entry;
  }

  // Throws `Closed` if `handle` has been moved from.
  static Handle& of(const std::unique_ptr<Handle>& handle) {
    if (!handle) throw Closed("this object has been moved from; use the one that it was moved to");
    return *handle;
  }

  Hold& usable(Timeout timeout = {}) {
    Entry* entry = newest_.load(std::memory_order_acquire);
    return entry->is_ours() ? *entry->hold : reopen(entry, timeout);
  }

  // Null while it is only inherited.
  [[nodiscard]] Hold* if_ours() const {
    const Entry* entry = newest_;
    return entry->is_ours() ? entry->hold.get() : nullptr;
  }

  // Good only for what never changes, such as the name.
  [[nodiscard]] const Hold& facts() const { return *newest_.load()->hold; }

  void close() noexcept {
    for (Entry* entry = newest_; !entry->is_ours();) {
      entry->hold->close_inherited();
      Entry* newer = newest_;
      if (newer == entry) return;
      entry = newer;
    }
    const Entry* entry = newest_;
    entry->hold->close();
    for (entry = entry->inherited; entry != nullptr; entry = entry->inherited) entry->hold->close_inherited();
  }

 private:
  struct Entry {
    std::shared_ptr<Hold> hold;
    std::uint32_t depth;
    Entry* inherited;

    [[nodiscard]] bool is_ours() const { return depth == fork_depth.load(std::memory_order_relaxed); }
  };

  Hold& reopen(Entry* inherited, Timeout timeout) {
    auto fresh =
        std::make_unique<Entry>(Entry{Hold::make(inherited->hold->reopen(timeout)), fork_depth, inherited});
    if (Entry* winner = inherited; !newest_.compare_exchange_strong(winner, fresh.get())) {
      fresh->hold->close();
      return *winner->hold;
    }
    Hold& hold = *fresh.release()->hold;
    if (inherited->hold->closed()) hold.close();  // another thread closed it meanwhile
    return hold;
  }

  std::atomic<Entry*> newest_;
};

}  // namespace cuev::detail
