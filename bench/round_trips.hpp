#pragma once

#include <map>

#include "bench/transports.hpp"

namespace cuev::bench {

// What each side queues before every signal.
enum class Work { host_only, nothing, upload, kernel };

struct Scenario {
  Work work;
  bool stream_waits;
  std::vector<Method> methods;
};

// Times every method between the same two processes, in alternating blocks, so that drift hits them alike.
std::map<Method, Stats> measure_round_trips(const Scenario& scenario);

}  // namespace cuev::bench
