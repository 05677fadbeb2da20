#include "client/base/warnings.hpp"

#include <unistd.h>

#include <atomic>
#include <charconv>
#include <cuev/timeout.hpp>
#include <iostream>

#include "support/deadline.hpp"
#include "support/format.hpp"
#include "support/text.hpp"

namespace cuev::detail {
namespace {

using namespace std::chrono_literals;
using std::chrono::nanoseconds;

constexpr nanoseconds kDefaultThreshold = 60s;

nanoseconds read_threshold() {
  const std::string text = support::environment("CUEV_WARN_AFTER");
  if (text.empty()) return kDefaultThreshold;
  double seconds = -1;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, seconds).ptr == end && seconds >= 0) {
    return seconds == 0 ? nanoseconds::max() : Timeout(std::chrono::duration<double>(seconds)).duration();
  }
  warn(support::format("CUEV_WARN_AFTER is {}, and is ignored; give seconds, or 0 for never",
                       support::quote(text)));
  return kDefaultThreshold;
}

// Not a guarded static, which a fork could copy half way.
nanoseconds threshold() {
  static constinit std::atomic<nanoseconds> known{-1ns};
  if (known.load(std::memory_order_relaxed) < 0ns) known = read_threshold();
  return known.load(std::memory_order_relaxed);
}

}  // namespace

void warn(const std::string& text) { std::cerr << support::format("cuev: {}\n", text); }

bool is_overdue(nanoseconds waited) { return waited >= threshold(); }

void warn_of_long_wait(const std::string& awaited) {
  warn(support::format("pid {} has waited {:g} s for {}; see `cuevctl why {}`, or set CUEV_WARN_AFTER=0",
                       ::getpid(), support::seconds(threshold()), awaited, ::getpid()));
}

}  // namespace cuev::detail
