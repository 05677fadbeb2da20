// Where the log goes. spdlog may bundle its own {fmt}, which cannot share a file with ours.
#pragma once

#include <string>

namespace cuev::daemon::log {

enum class Level { debug, info, warn, error, off };

// Logs go to standard error.
void start(Level level);
bool enabled(Level level);
void write(Level level, const std::string& line);

}  // namespace cuev::daemon::log
