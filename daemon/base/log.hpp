#pragma once

#include <utility>

#include "daemon/base/log_sink.hpp"
#include "support/format.hpp"
#include "support/text.hpp"

namespace cuev::daemon::log {

// Users' text must go through `support::quote` or `support::printable` first.
template <class... Values>
void debug(fmt::format_string<Values...> text, Values&&... values) {
  if (enabled(Level::debug)) write(Level::debug, support::format(text, std::forward<Values>(values)...));
}
template <class... Values>
void info(fmt::format_string<Values...> text, Values&&... values) {
  if (enabled(Level::info)) write(Level::info, support::format(text, std::forward<Values>(values)...));
}
template <class... Values>
void warn(fmt::format_string<Values...> text, Values&&... values) {
  if (enabled(Level::warn)) write(Level::warn, support::format(text, std::forward<Values>(values)...));
}
template <class... Values>
void error(fmt::format_string<Values...> text, Values&&... values) {
  if (enabled(Level::error)) write(Level::error, support::format(text, std::forward<Values>(values)...));
}

}  // namespace cuev::daemon::log
