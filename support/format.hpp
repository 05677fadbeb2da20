#pragma once

#include <fmt/format.h>

#include <string>

namespace cuev::support {

std::string vformat(fmt::string_view text, fmt::format_args values);

// `fmt::format`, compiled once. Header-only {fmt} would add seconds to every file that calls it directly.
template <class... Values>
std::string format(fmt::format_string<Values...> text, Values&&... values) {
  return support::vformat(text, fmt::make_format_args(values...));
}

}  // namespace cuev::support
