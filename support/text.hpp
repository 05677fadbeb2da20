#pragma once

#include <string>
#include <string_view>

namespace cuev::support {

// Whether `text` is valid UTF-8 with no control characters.
bool is_plain_text(std::string_view text);

// Escapes whatever a terminal or a line-based reader would act on, and bytes that are not UTF-8.
std::string printable(std::string_view text);

// `printable`, in double quotes.
std::string quote(std::string_view text);

// The variable's value; empty if it is unset.
std::string environment(const char* name);

}  // namespace cuev::support
