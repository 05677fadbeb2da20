// What the supervisor and the actors of one queue share.
#pragma once

#include "tests/chaos/queue_ledger.hpp"

namespace cuev::chaos {

// The producers have the first parts, and the consumers the rest.
inline constexpr std::size_t kQueueProducers = 3;
inline constexpr std::size_t kQueueParts = 6;

// The most items that a producer puts before it flushes, or that a consumer takes at once.
inline constexpr std::size_t kQueueBatch = 3;

struct QueueBoard {
  std::array<Count, kQueueParts> newest;  // the id of the last item that each has sent or checked
  std::array<Count, kQueueParts> taking;  // how many items a consumer may have that the ledger lacks
  Count checked;
  Count no_producer_is_spared;
  QueueLedger ledger;
};

struct QueueStage {
  const Stage& stage;
  std::size_t max_items;
  QueueBoard& board;
};

}  // namespace cuev::chaos
