// The ways for two processes to signal each other that the round trips compare.
#pragma once

#include <atomic>
#include <functional>
#include <memory>

#include "bench/measure.hpp"
#include "driver/api.hpp"

namespace cuev::bench {

enum class Method {
  counter,
  spinning_counter,
  counter_in_c,
  counter_in_rust,
  ipc,
  event_and_pipe,
  stream_write,
  event_and_write,
  pipe,
  pipe_on_one_core,
  spin,
  spin_on_two_words
};

// One process's end. Rounds count from 1.
struct End {
  std::function<void(std::uint64_t round)> signal;
  std::function<void(std::uint64_t round)> await;
};

// Where an end's signals and waits go. With no stream, both are on the host.
struct EndConfig {
  int side;  // 0 or 1
  CUstream stream;
  bool stream_waits;
};

// Made before the fork. Each process then asks it for its end.
using Transport = std::function<End(const EndConfig&)>;

// Whether the build has made the Rust ends.
bool has_rust();

Transport make_transport(Method method, const Client& client);

}  // namespace cuev::bench
