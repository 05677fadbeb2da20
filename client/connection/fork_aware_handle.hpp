#pragma once

#include <atomic>
#include <cuev/errors.hpp>
#include <cuev/timeout.hpp>
#include <memory>

#include "client/base/moved_from.hpp"
#include "client/process/fork.hpp"
#include "support/never_destroyed.hpp"

namespace cuev::detail {

// What a public object points to. In a forked child, it swaps the parent's opening for one of the child's own
// on first use. It takes no lock, since a fork may have copied any lock in its held state.
template <class Object>
class ForkAwareHandle {
 public:
  explicit ForkAwareHandle(std::shared_ptr<Object> object) : newest_(new Entry{std::move(object), nullptr}) {}
  ForkAwareHandle(const ForkAwareHandle&) = delete;
  ForkAwareHandle& operator=(const ForkAwareHandle&) = delete;

  // Inherited entries are never destroyed: that would reach the parent's session and CUDA.
  ~ForkAwareHandle() {
    close();
    Entry* entry = newest_;
    const Entry* inherited = entry->is_ours() ? entry->inherited : entry;
    if (inherited != nullptr) support::leak_on_purpose(inherited);
    if (entry->is_ours()) delete entry;
  }

  static ForkAwareHandle& of(const std::unique_ptr<ForkAwareHandle>& handle) {
    return unless_moved_from(handle);
  }

  Object& usable(Timeout timeout = {}) {
    Entry* entry = newest_.load(std::memory_order_acquire);
    return entry->is_ours() ? *entry->object : reopen(entry, timeout);
  }

  // Null while it is only inherited.
  [[nodiscard]] Object* if_ours() const {
    const Entry* entry = newest_;
    return entry->is_ours() ? entry->object.get() : nullptr;
  }

  // Good only for what never changes, such as the name.
  [[nodiscard]] const Object& info() const { return *newest_.load()->object; }

  void close() noexcept {
    for (Entry* entry = newest_; !entry->is_ours();) {
      entry->object->close_inherited();
      Entry* newer = newest_;
      if (newer == entry) return;
      entry = newer;
    }
    const Entry* entry = newest_;
    entry->object->close();
    for (entry = entry->inherited; entry != nullptr; entry = entry->inherited)
      entry->object->close_inherited();
  }

 private:
  struct Entry {
    std::shared_ptr<Object> object;
    Entry* inherited;
    ForkGeneration generation = {};

    [[nodiscard]] bool is_ours() const { return !generation.is_inherited(); }
  };

  [[gnu::cold, gnu::noinline]] Object& reopen(Entry* inherited, Timeout timeout) {
    auto fresh = std::make_unique<Entry>(Entry{Object::make(inherited->object->reopen(timeout)), inherited});
    if (Entry* winner = inherited; !newest_.compare_exchange_strong(winner, fresh.get())) {
      fresh->object->close();
      return *winner->object;
    }
    Object& object = *fresh.release()->object;
    if (inherited->object->closed()) object.close();  // another thread closed it meanwhile
    return object;
  }

  std::atomic<Entry*> newest_;
};

}  // namespace cuev::detail
