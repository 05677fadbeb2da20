#include "daemon/base/log_sink.hpp"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <array>

namespace cuev::daemon::log {
namespace {

// Never destroyed, since a GPU worker that is stuck may outlive `main`.
spdlog::logger* logger = nullptr;

spdlog::level::level_enum native(Level level) {
  using namespace spdlog;
  constexpr std::array levels{level::debug, level::info, level::warn, level::err, level::off};
  return levels.at(static_cast<std::size_t>(level));
}

}  // namespace

void start(Level level) {
  logger = new spdlog::logger("cuevd", std::make_shared<spdlog::sinks::stderr_sink_mt>());
  logger->set_level(native(level));
}

bool enabled(Level level) { return logger != nullptr && logger->should_log(native(level)); }

void write(Level level, const std::string& line) { logger->log(native(level), spdlog::string_view_t(line)); }

}  // namespace cuev::daemon::log
