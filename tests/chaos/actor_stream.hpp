#pragma once

#include <cuev/cuev.hpp>

#include "driver/memory.hpp"
#include "driver/work_stream.hpp"
#include "support/shared_memory.hpp"
#include "tests/chaos/board.hpp"

namespace cuev::chaos {

// Where an actor reads and writes shared words in order: a stream, or with no GPU its thread.
class ActorStream {
 public:
  explicit ActorStream(const Stage& stage);

  [[nodiscard]] StreamOrHost where() const { return stream_ ? StreamOrHost(stream_->get()) : host; }

  Ticket record(const SharedEvent& event) const;
  void block(const SharedEvent& event, Ticket ticket) const;

  // Holds the stream up for a moment.
  void dawdle() const;

  void store(void* word, std::uint64_t value);

  // The result is there once the work has finished.
  const std::atomic<std::uint64_t>& load(const void* word);

  // Only with a GPU.
  [[nodiscard]] const driver::WorkStream& on_gpu() const { return *stream_; }

  // Waits for the queued work, for good unless `give_up` says so.
  bool finish(const std::function<bool()>& give_up) const;

 private:
  using Staging = std::array<std::atomic<std::uint64_t>, 512>;

  std::atomic<std::uint64_t>& next_word() { return (*staging_)[used_++ % staging_->size()]; }

  Board& board_;
  support::Shared<Staging> staging_;
  std::size_t used_ = 0;
  std::optional<driver::WorkStream> stream_;
  std::optional<driver::HostRegistration> pinned_board_;
  std::optional<driver::HostRegistration> pinned_staging_;
};

}  // namespace cuev::chaos
