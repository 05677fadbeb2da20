#include "tools/ctl/output.hpp"

#include <algorithm>
#include <iomanip>
#include <iostream>

#include "support/format.hpp"
#include "support/text.hpp"
#include "tools/ctl/commands.hpp"

namespace cuev::ctl {
namespace {

std::size_t width_of(const std::string& text) {
  const auto starts_a_character = [](char byte) { return (static_cast<unsigned char>(byte) & 0xc0) != 0x80; };
  return static_cast<std::size_t>(std::ranges::count_if(text, starts_a_character));
}

}  // namespace

std::string text_of(const Json& value) { return value.dump(-1, ' ', true, Json::error_handler_t::replace); }

void print(const Json& value) { std::cout << text_of(value) << '\n'; }

void print_failure(const char* type, const char* message) { print({{"error", type}, {"message", message}}); }

std::string cell(const Json& value) {
  if (value.is_null()) return "-";
  if (value.is_number_float()) return support::format("{:.1f}", value.get<double>());
  return value.is_string() ? support::printable(value.get_ref<const std::string&>()) : value.dump();
}

std::string duration_text(double seconds) {
  const auto whole = static_cast<std::uint64_t>(seconds);
  if (whole < 120) return cell(seconds) + " s";
  if (whole < 7200) return support::format("{} min {} s", whole / 60, whole % 60);
  return support::format("{} h {} min", whole / 3600, whole / 60 % 60);
}

std::string table(const std::vector<std::vector<std::string>>& rows) {
  if (rows.size() < 2) return {};
  std::vector<std::size_t> widths(rows.front().size());
  for (const auto& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], width_of(row[i]));
  }
  std::string text;
  for (const auto& row : rows) {
    for (std::size_t i = 0; i + 1 < row.size(); ++i)
      text += row[i] + std::string(widths[i] - width_of(row[i]) + 2, ' ');
    text += row.back() + '\n';
  }
  return text;
}

}  // namespace cuev::ctl
