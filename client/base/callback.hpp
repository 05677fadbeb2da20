#pragma once

#include <fmt/format.h>

#include <exception>

#include "client/base/warnings.hpp"
#include "support/text.hpp"

namespace cuev::detail {

// Runs a user's callback where nobody could catch what it throws. `which` is such as "an on_broken".
template <class Callback, class... Arguments>
void call_contained(const char* which, const Callback& callback, const Arguments&... arguments) {
  try {
    callback(arguments...);
  } catch (const std::exception& thrown) {
    warn(fmt::format("{} callback threw: {}", which, support::printable(thrown.what())));
  } catch (...) {
    warn(fmt::format("{} callback threw", which));
  }
}

}  // namespace cuev::detail
