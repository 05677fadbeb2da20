// How an actor or a supervisor fails.
#pragma once

#include <set>
#include <stdexcept>
#include <string>

#include "support/format.hpp"

namespace cuev::chaos {

[[noreturn]] inline void fail(const std::string& why) { throw std::logic_error(why); }

template <class... Values>
void require(bool condition, fmt::format_string<Values...> otherwise, Values&&... values) {
  if (!condition) fail(support::format(otherwise, std::forward<Values>(values)...));
}

// The files of tables and buffers that this process has open or mapped.
std::set<std::string> shared_files();

// Waits for those to go. By default only the daemon's table may stay: one descriptor, and mappings of one
// file.
void expect_no_leak(std::size_t most_files = 2);

}  // namespace cuev::chaos
