#pragma once

#include <string>

#include "support/text.hpp"

namespace cuev::daemon::log {

enum class Level { debug, info, warn, error, off };

// Logs go to standard error.
void start(Level level);
bool enabled(Level level);
void write(Level level, const std::string& line);

// Users' text must go through `support::quote` or `support::printable` first.
template <class... Parts>
void at(Level level, const Parts&... parts) {
  if (enabled(level)) write(level, support::concat(parts...));
}

template <class... Parts>
void debug(const Parts&... parts) {
  at(Level::debug, parts...);
}
template <class... Parts>
void info(const Parts&... parts) {
  at(Level::info, parts...);
}
template <class... Parts>
void warn(const Parts&... parts) {
  at(Level::warn, parts...);
}

}  // namespace cuev::daemon::log
