// The lines that the library writes to standard error.
#pragma once

#include <chrono>
#include <string>

namespace cuev::detail {

void warn(const std::string& text);

// Whether a wait has lasted for $CUEV_WARN_AFTER, which is read once.
bool is_overdue(std::chrono::nanoseconds waited);

void warn_of_long_wait(const std::string& awaited);

}  // namespace cuev::detail
