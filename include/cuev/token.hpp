#pragma once

#include <string>
#include <utility>

namespace cuev {

/// Stands for one event, buffer, channel or queue, whatever becomes of its name. Send `text()` to another
/// process.
class Token {
 public:
  explicit Token(std::string text) : text_(std::move(text)) {}

  /// Short, opaque ASCII.
  [[nodiscard]] const std::string& text() const { return text_; }

 private:
  std::string text_;
};

}  // namespace cuev
