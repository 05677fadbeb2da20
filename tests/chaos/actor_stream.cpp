#include "tests/chaos/actor_stream.hpp"

#include <thread>

namespace cuev::chaos {

using driver::cuda;
using Word = std::atomic<std::uint64_t>;

ActorStream::ActorStream(const Stage& stage) : board_(stage.board) {
  if (stage.mode == Mode::host) return;
  driver::start();
  stream_.emplace(0);
  pinned_board_.emplace(&board_, sizeof board_);
  pinned_staging_.emplace(&*staging_, sizeof(Staging));
}

Ticket ActorStream::record(const SharedEvent& event) const {
  return stream_ ? event.record(stream_->get()) : event.record(host);
}

void ActorStream::block(const SharedEvent& event, Ticket ticket) const {
  if (stream_) return event.block(stream_->get(), ticket);
  event.synchronize(ticket);
}

void ActorStream::dawdle() const {
  static_assert(offsetof(Board, clock) == 0);
  if (stream_)
    cuda().stream_wait_value(stream_->get(), pinned_board_->address(), board_.clock + 1,
                             CU_STREAM_WAIT_VALUE_GEQ);
}

void ActorStream::store(void* word, std::uint64_t value) {
  if (!stream_) return static_cast<Word*>(word)->store(value, std::memory_order_relaxed);
  Word& source = next_word();
  source = value;
  stream_->upload(word, &source, sizeof source);
}

const Word& ActorStream::load(const void* word) {
  Word& copy = next_word();
  copy = stream_ ? 0 : static_cast<const Word*>(word)->load(std::memory_order_relaxed);
  if (stream_) stream_->download(&copy, word, sizeof copy);
  return copy;
}

bool ActorStream::finish(const std::function<bool()>& give_up) const {
  if (!stream_) return true;
  while (cuda().stream_query.unchecked(stream_->get()) == CUDA_ERROR_NOT_READY) {
    if (give_up()) return false;
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  stream_->synchronize();
  return true;
}

}  // namespace cuev::chaos
