#include "client/warnings.hpp"

#include <unistd.h>

#include <atomic>
#include <charconv>
#include <cuev/timeout.hpp>
#include <iostream>

#include "support/deadline.hpp"
#include "support/text.hpp"

namespace cuev::detail {
namespace {

using namespace std::chrono_literals;
using std::chrono::nanoseconds;
using support::concat;

constexpr nanoseconds kUsualPatience = 60s;

nanoseconds read_patience() {
  const std::string text = support::environment("CUEV_WARN_AFTER");
  if (text.empty()) return kUsualPatience;
  double seconds = -1;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, seconds).ptr == end && seconds >= 0) {
    return seconds == 0 ? nanoseconds::max() : Timeout(std::chrono::duration<double>(seconds)).duration();
  }
  warn(concat("CUEV_WARN_AFTER is ", support::quote(text), ", and is ignored; give seconds, or 0 for never"));
  return kUsualPatience;
}

// Not a guarded static, which a fork could copy half way.
nanoseconds patience() {
  static constinit std::atomic<nanoseconds> known{-1ns};
  if (known.load(std::memory_order_relaxed) < 0ns) known = read_patience();
  return known.load(std::memory_order_relaxed);
}

}  // namespace

void warn(const std::string& text) { std::cerr << concat("cuev: ", text, '\n'); }

bool is_overdue(nanoseconds waited) { return waited >= patience(); }

void warn_of_long_wait(const std::string& awaited) {
  warn(concat("pid ", ::getpid(), " has waited ", support::seconds(patience()), " s for ", awaited,
              "; see `cuevctl why ", ::getpid(), "`, or set CUEV_WARN_AFTER=0"));
}

}  // namespace cuev::detail
