#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <utility>

namespace cuev::support {

// A list that is only ever added to, newest first. It takes no lock, so a forked child can use its parent's.
// Values never move.
template <class Value>
class GrowOnlyList {
  struct Node {
    Value value;
    Node* older;
  };

 public:
  class Iterator {
   public:
    explicit Iterator(Node* node) : node_(node) {}
    Value& operator*() const { return node_->value; }
    void operator++() { node_ = node_->older; }
    bool operator==(const Iterator&) const = default;

   private:
    Node* node_;
  };

  constexpr GrowOnlyList() = default;
  GrowOnlyList(const GrowOnlyList&) = delete;
  GrowOnlyList& operator=(const GrowOnlyList&) = delete;
  ~GrowOnlyList() {
    for (Node* node = newest_; node != nullptr;) delete std::exchange(node, node->older);
  }

  [[nodiscard]] Iterator begin() const { return Iterator(newest_); }
  [[nodiscard]] Iterator end() const { return Iterator(nullptr); }

  // The newest value that matches, or null.
  template <class Matches>
  [[nodiscard]] Value* find(const Matches& matches) const {
    return find_from(newest_, matches);
  }

  // Adds what `make` returns, unless a value matches. Threads that race all get the same value, and the
  // losers destroy the ones that they made.
  template <class Matches, class Make>
  Value& find_or_add(const Matches& matches, const Make& make) {
    std::unique_ptr<Node> fresh;
    for (Node* head = newest_;;) {
      if (Value* known = find_from(head, matches)) return *known;
      if (!fresh) fresh.reset(new Node{make(), nullptr});
      fresh->older = head;
      if (newest_.compare_exchange_strong(head, fresh.get())) return fresh.release()->value;
    }
  }

  void add(Value value) {
    auto* fresh = new Node{std::move(value), newest_};
    while (!newest_.compare_exchange_weak(fresh->older, fresh)) {
    }
  }

 private:
  template <class Matches>
  static Value* find_from(Node* node, const Matches& matches) {
    while (node != nullptr && !matches(std::as_const(node->value))) node = node->older;
    return node != nullptr ? &node->value : nullptr;
  }

  std::atomic<Node*> newest_{nullptr};
};

}  // namespace cuev::support
