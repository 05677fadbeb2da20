#include "proto/queue.hpp"

namespace cuev::proto {

// The newest item's producer may have stopped before it counted the item in its entry, so whoever comes next
// does that. While the tail stays the same the count is right or one short, and its low bit tells which.
std::uint64_t QueueState::settled_tail() const {
  const std::uint64_t tail = header().tail.load();
  Word& published = entry(tail >> 1 & (kMaxSegments - 1)).published;
  std::uint64_t count = published.load();
  if ((count & 1) != (tail & 1) && header().tail.load() == tail)
    published.compare_exchange_strong(count, count + 1);
  return tail;
}

std::uint64_t QueueState::taken_count() const {
  std::uint64_t taken = 0;
  for (std::uint32_t index = entries_used(); index-- > 0;) taken += entry(index).taken.load();
  return taken;
}

std::uint64_t QueueState::size() const {
  const std::uint64_t put = put_count();
  return put - std::min(taken_count(), put);
}

bool QueueState::is_full_at(std::uint64_t put, std::uint64_t& known_taken) const {
  const std::uint64_t most = header().max_items.load();
  const auto seems_full = [&] { return most != 0 && put - std::min(known_taken, put) >= most; };
  if (seems_full()) known_taken = taken_count();
  return seems_full();
}

bool QueueState::try_publish(std::uint32_t index, Node& node, std::uint64_t& known_taken) const {
  Word& published = entry(index).published;
  std::uint64_t count = published.load();
  for (;;) {
    std::uint64_t tail = settled_tail();
    const std::uint64_t put = number_in(tail);
    if (is_full_at(put, known_taken)) return false;
    node.state.store(Node::state_of(Node::Stage::offered, put + 1), std::memory_order_release);
    const std::uint64_t next = ((put + 1) << kIndexBits | index) << 1 | ((count + 1) & 1);
    if (header().tail.compare_exchange_strong(tail, next)) break;
  }
  published.compare_exchange_strong(count, count + 1);
  return true;
}

// A node is reused only once its item counts as taken, and an entry only once all of its items do. So if both
// are the same after the node has been read, it was that item's.
std::optional<QueueHead> QueueState::head_of(std::uint32_t index, std::uint64_t buffer,
                                             std::span<Node> nodes) const {
  const SegmentEntry& segment = entry(index);
  for (;;) {
    const std::uint64_t count = segment.taken.load();
    if (count >= segment.published.load()) return std::nullopt;
    Node& node = nodes[count % nodes.size()];
    const std::uint64_t state = node.state.load();
    if (segment.buffer.load() != buffer) return std::nullopt;
    if (segment.taken.load() != count) continue;
    if (Node::stage_in(state) == Node::Stage::offered) return QueueHead{&node, count, Node::value_in(state)};
    count_as_taken(index, count);
  }
}

bool QueueState::try_claim(std::uint32_t index, const QueueHead& head, std::uint64_t client) const {
  std::uint64_t offered = Node::state_of(Node::Stage::offered, head.number);
  if (!head.node->state.compare_exchange_strong(offered, Node::state_of(Node::Stage::claimed, client)))
    return false;
  count_as_taken(index, head.count);
  return true;
}

}  // namespace cuev::proto
