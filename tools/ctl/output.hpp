#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

namespace cuev::ctl {

using Json = nlohmann::ordered_json;

// On one line, and all ASCII, so that no name can act on a terminal.
std::string text_of(const Json& value);
void print(const Json& value);

// A value as a table shows it: inert, and "-" for none.
std::string cell(const Json& value);

// Such as "3.2 s" or "5 min 3 s".
std::string duration_text(double seconds);

inline Json or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

// The first row is the heading. Nothing, if there is no other.
std::string table(const std::vector<std::vector<std::string>>& rows);

}  // namespace cuev::ctl
