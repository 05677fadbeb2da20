#pragma once

#include <exception>

#include "client/base/warnings.hpp"
#include "support/format.hpp"
#include "support/text.hpp"

namespace cuev::detail {

// Runs a user's callback where nobody could catch what it throws. `which` is such as "an on_broken".
template <class Callback, class... Arguments>
void call_contained(const char* which, const Callback& callback, const Arguments&... arguments) {
  try {
    callback(arguments...);
  } catch (const std::exception& thrown) {
    warn(support::format("{} callback threw: {}", which, support::printable(thrown.what())));
  } catch (...) {
    warn(support::format("{} callback threw", which));
  }
}

}  // namespace cuev::detail
