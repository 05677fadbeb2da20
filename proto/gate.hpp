// A holder entry's gate: a word that its streams wait for after the event's own. A break frees every stream
// from the event's word, so the gate is what keeps each process's work back until that process has been told.
//
//   state    the word holds      a wait for `base + ticket` passes     set by
//   -------  ------------------  ------------------------------------  -------------------------------------
//   armed    kArmed + base       always                                the holder, before its first wait
//   closed   base + last_good    only if that ticket had completed     whoever breaks the event
//   open     kOpen + base + n    always                                the holder, once told or when leaving
//
// Like the event's word, it is never reset. Each life's base is above every wait of the lives before, so a
// stream that reaches an old wait late still passes it, and a stalled breaker cannot close a later life.
#pragma once

#include "proto/table.hpp"

namespace cuev::proto {

class Gate {
 public:
  explicit Gate(Word& word) : word_(&word) {}

  // Returns the base.
  [[nodiscard]] std::uint64_t arm() const {
    const std::uint64_t base = (word_->load() + 1) % kBases;
    word_->store(kArmed + base);
    return base;
  }

  // Unless it is not armed, or its holder entry is another event's.
  void close(const HolderEntry& holder, std::uint64_t generation, std::uint64_t last_good) const {
    std::uint64_t armed = word_->load();
    if (armed - kArmed < kBases && holder.generation == generation)
      word_->compare_exchange_strong(armed, armed - kArmed + last_good);
  }

  // For the rest of this life.
  void open(std::uint64_t highest_wait) const { word_->store(kOpen + highest_wait); }

 private:
  static constexpr std::uint64_t kBases = std::uint64_t{1} << 59;
  static constexpr std::uint64_t kOpen = 2 * kBases;
  static constexpr std::uint64_t kArmed = 4 * kBases;

  Word* word_;
};

}  // namespace cuev::proto
