#pragma once

#include <exception>
#include <iostream>

#include "support/text.hpp"

namespace cuev::detail {

// Runs a user's callback where nobody could catch what it throws. `which` is such as "an on_broken".
template <class Callback, class Argument>
void call_contained(const char* which, const Callback& callback, const Argument& argument) {
  try {
    callback(argument);
  } catch (const std::exception& thrown) {
    std::cerr << support::concat("cuev: ", which, " callback threw: ", support::printable(thrown.what()),
                                 '\n');
  } catch (...) {
    std::cerr << support::concat("cuev: ", which, " callback threw\n");
  }
}

}  // namespace cuev::detail
