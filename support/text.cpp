#include "support/text.hpp"

#include <boost/locale/utf.hpp>
#include <cstdlib>

#include "support/format.hpp"

namespace cuev::support {
namespace {

namespace utf = boost::locale::utf;

struct Character {
  utf::code_point code;
  std::string_view bytes;
};

// An invalid sequence comes off one byte at a time.
Character take_character(std::string_view& text) {
  const char* end = text.data();
  const utf::code_point code = utf::utf_traits<char>::decode(end, text.data() + text.size());
  const bool valid = code != utf::illegal && code != utf::incomplete;
  const std::string_view bytes = text.substr(0, valid ? static_cast<std::size_t>(end - text.data()) : 1);
  text.remove_prefix(bytes.size());
  return {valid ? code : utf::illegal, bytes};
}

bool is_plain(utf::code_point code) {
  return code != utf::illegal && code >= 0x20 && (code < 0x7f || code > 0x9f);
}

// Line separators, and the marks that reverse the direction of what follows.
bool changes_layout(utf::code_point code) {
  return (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
}

std::string escape(std::string_view text, bool escape_quotes) {
  std::string out;
  while (!text.empty()) {
    const auto [code, bytes] = take_character(text);
    if (code == '\n') {
      out += "\\n";
    } else if (is_plain(code) && !changes_layout(code)) {
      if (code == '\\' || (escape_quotes && code == '"')) out += '\\';
      out += bytes;
    } else {
      for (const char byte : bytes) out += support::format("\\x{:02x}", static_cast<unsigned char>(byte));
    }
  }
  return out;
}

}  // namespace

bool is_plain_text(std::string_view text) {
  while (!text.empty()) {
    if (!is_plain(take_character(text).code)) return false;
  }
  return true;
}

std::string printable(std::string_view text) { return escape(text, false); }

std::string quote(std::string_view text) { return support::format("\"{}\"", escape(text, true)); }

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

}  // namespace cuev::support
